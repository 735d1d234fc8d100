#include "lut/fit.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace spanstep {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();

template <class T>
T* take_with_margins(Carver& carver, std::int64_t count) {
  T* array = carver.take<T>(count + 2 * kernels::kLutMargin);
  return array == nullptr ? nullptr : array + kernels::kLutMargin;
}

/// NumPy's linear quantiles, with its float32 roundings.
void quantile_levels(std::span<const float> sorted, std::span<float> levels) {
  const std::size_t last = sorted.size() - 1;
  for (std::size_t i = 0; i < levels.size(); ++i) {
    const float share = static_cast<float>(i) / static_cast<float>(levels.size() - 1);
    const float position = static_cast<float>(last) * share;
    const std::size_t below = std::min(static_cast<std::size_t>(position), last);
    const float fraction = position - std::floor(position);
    const float low = sorted[below];
    const float high = sorted[std::min(below + 1, last)];
    const float gap = high - low;
    if (gap > kLargest) {
      levels[i] = low * (1 - fraction) + high * fraction;
    } else {
      levels[i] = fraction >= 0.5F ? high - gap * (1 - fraction) : low + gap * fraction;
    }
  }
}

}  // namespace

FitScratch::FitScratch(Carver& carver, std::int64_t count)
    : values(take_with_margins<float>(carver, count)),
      codes(take_with_margins<std::uint8_t>(carver, count)),
      sorted(take_with_margins<float>(carver, count)),
      sums(take_with_margins<double>(carver, count)),
      sort{take_with_margins<float>(carver, count), take_with_margins<std::uint32_t>(carver, count),
           take_with_margins<std::uint32_t>(carver, count),
           take_with_margins<std::uint32_t>(carver, count)} {}

void fit_and_encode(const LutOptions& options, const kernels::LutKernels& kernels,
                    const FitScratch& scratch, std::int64_t count, float* levels) {
  const int level_count = 1 << options.bits;
  const bool squashes = options.preconditioner == Preconditioner::tanh;
  float center = 0;
  float width = 1;
  if (squashes) {
    const auto [mean, deviation] = kernels.spread(scratch.values, count);
    center = mean;
    width = (deviation < 1e-6F ? 1 : deviation) * static_cast<float>(options.precondition_strength);
    width = std::clamp(width, std::numeric_limits<float>::min(), kLargest);
    kernels.squash(scratch.values, count, center, width);
  }

  kernels.sort(scratch.values, count, scratch.sorted, scratch.sort);
  quantile_levels({scratch.sorted, static_cast<std::size_t>(count)},
                  {levels, levels + level_count});
  kernels.refine(scratch.sorted, count, levels, level_count, options.refine_steps, 1e-6F,
                 scratch.sums);
  kernels.encode(scratch.values, count, levels, level_count, scratch.codes);

  for (int i = 0; squashes && i < level_count; ++i) {
    const float level = std::atanh(std::clamp(levels[i], -0.999F, 0.999F)) * width + center;
    levels[i] = std::clamp(level, -kLargest, kLargest);
  }
}

}  // namespace spanstep
