#include "lut/fit.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace spanstep::internal {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();

template <class T>
T* take_with_margins(Arena& arena, std::int64_t count) {
  T* array = arena.take<T>(count + 2 * kernels::kLutMargin);
  return array == nullptr ? nullptr : array + kernels::kLutMargin;
}

}  // namespace

FitScratch::FitScratch(Arena& arena, std::int64_t count, std::int64_t optimal_levels)
    : values(take_with_margins<float>(arena, count)),
      codes(take_with_margins<std::uint8_t>(arena, count)),
      sorted(take_with_margins<float>(arena, count)),
      sums(take_with_margins<double>(arena, count)),
      sort{take_with_margins<float>(arena, count), take_with_margins<std::uint32_t>(arena, count),
           take_with_margins<std::uint32_t>(arena, count),
           take_with_margins<std::uint32_t>(arena, count)},
      optimal(arena, optimal_levels > 0 ? count : 0, optimal_levels) {}

void fit_levels(const LutOptions& options, const kernels::LutKernels& kernels,
                const FitScratch& scratch, std::int64_t count, float* levels, bool encodes) {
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
  const std::span<const float> sorted(scratch.sorted, count);
  const std::span<float> book(levels, level_count);
  const auto refine = [&](float tolerance) {
    kernels.refine(scratch.sorted, count, levels, level_count, options.refine_steps, tolerance,
                   scratch.sums);
  };
  if (options.fit == Fit::quantile) {
    quantile_levels(sorted, book);
    refine(1e-6F);
  } else if (!distinct_levels(sorted, book)) {
    if (options.fit == Fit::optimal) {
      optimal_levels(sorted, book, scratch.optimal);
    } else {
      density_levels(sorted, book);
      refine(0);
    }
  }
  if (encodes) kernels.encode(scratch.values, count, levels, level_count, scratch.codes);

  for (int i = 0; squashes && i < level_count; ++i) {
    const float level = std::atanh(std::clamp(levels[i], -0.999F, 0.999F)) * width + center;
    levels[i] = std::clamp(level, -kLargest, kLargest);
  }
}

}  // namespace spanstep::internal
