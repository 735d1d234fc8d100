#include "lut/lut_kernels.h"

#include "lut/sort_kernels.h"
#include "simd/lookup.h"

// After simd.h, which configures Highway.
#include <hwy/contrib/math/math-inl.h>

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

using Codes = hn::Rebind<std::uint8_t, Floats>;
constexpr Codes kCodes;

/// In double, where the sum cannot overflow. It has the bits of the float32 midpoint otherwise.
SPANSTEP_INLINE float midpoint(float a, float b) {
  return static_cast<float>((static_cast<double>(a) + b) * 0.5);
}

/// ends[j] = how many values are at most limits[j]. The searches advance together and without
/// branches, so that their loads overlap.
void count_up_to(const float* sorted, std::int64_t count, const float* limits, int limit_count,
                 std::uint32_t* ends) {
  for (int j = 0; j < limit_count; ++j) ends[j] = 0;
  for (std::int64_t span = count; span > 1; span -= span / 2) {
    const auto half = static_cast<std::uint32_t>(span / 2);
    for (int j = 0; j < limit_count; ++j) {
      ends[j] += half & -static_cast<std::uint32_t>(sorted[ends[j] + half - 1] <= limits[j]);
    }
  }
  for (int j = 0; j < limit_count; ++j) ends[j] += sorted[ends[j]] <= limits[j] ? 1 : 0;
}

/// sums[b] - sums[a] is the sum of values [a, b). Running outward from zero keeps an outlier out
/// of the sums of smaller values, whose digits it would swallow.
void prefix_sums(const float* sorted, std::int64_t count, double* sums) {
  const float zero = 0;
  std::uint32_t origin = 0;
  count_up_to(sorted, count, &zero, 1, &origin);
  sums[origin] = 0;
  double up = 0;
  double down = 0;
  for (std::int64_t i = 0; i < most<std::int64_t>(origin, count - origin); ++i) {
    if (origin + i < count) sums[origin + i + 1] = up += sorted[origin + i];
    if (i < origin) sums[origin - i - 1] = down -= sorted[origin - i - 1];
  }
}

void refine(const float* sorted, std::int64_t count, float* levels, int level_count,
            std::int64_t steps, float tolerance, double* sums) {
  SPANSTEP_ASSERT(level_count > 0 && level_count <= kMaxLevels);
  if (steps > 0) prefix_sums(sorted, count, sums);
  float limits[kMaxLevels];
  std::uint32_t ends[kMaxLevels];
  for (bool moved = true; moved && steps > 0; --steps) {
    for (int j = 0; j + 1 < level_count; ++j) limits[j] = midpoint(levels[j], levels[j + 1]);
    count_up_to(sorted, count, limits, level_count - 1, ends);
    ends[level_count - 1] = static_cast<std::uint32_t>(count);
    moved = false;
    std::uint32_t begin = 0;
    for (int j = 0; j < level_count; begin = ends[j++]) {
      if (ends[j] <= begin) continue;
      const auto mean = static_cast<float>((sums[ends[j]] - sums[begin]) / (ends[j] - begin));
      moved |= __builtin_fabsf(mean - levels[j]) > tolerance;
      levels[j] = mean;
    }
  }
}

/// A binary search in every lane. Round r has its 2^r possible boundaries side by side, so that
/// the first rounds look them up in registers.
void encode(const float* values, std::int64_t count, const float* levels, int level_count,
            std::uint8_t* codes) {
  SPANSTEP_ASSERT(level_count <= kMaxLevels && (level_count & (level_count - 1)) == 0);
  float tree[kMaxLevels + 2 * kLanes] = {};
  for (int width = 1; width < level_count; width *= 2) {
    const int cell = level_count / width;
    for (int j = 0; j < width; ++j) {
      const float* above = levels + j * cell + cell / 2;
      const float middle = midpoint(above[-1], *above);
      tree[width + j] =
          middle < *above ? middle : above[-1];  // Neighboring floats have no midpoint.
    }
  }
  constexpr int kBatch = 4;  // Independent searches hide each other's latency.
  static_assert(kBatch * kLanes <= kLutMargin);
  for (std::int64_t i = 0; i < count; i += kBatch * kLanes) {
    VI code[kBatch];
    for (VI& lanes : code) lanes = hn::Zero(kI);
    for (int width = 1; width < level_count; width *= 2) {
      const TableSize size = table_size(width);
#pragma GCC unroll 4
      for (int k = 0; k < kBatch; ++k) {
        const auto above =
            hn::Gt(load(values + i + k * kLanes), look_up(size, tree + width, code[k]));
        code[k] = hn::Sub(hn::Add(code[k], code[k]), hn::BitCast(kI, hn::VecFromMask(kF, above)));
      }
    }
    for (int k = 0; k < kBatch; ++k) {
      hn::StoreU(hn::DemoteTo(kCodes, code[k]), kCodes, codes + i + k * kLanes);
    }
  }
}

/// Reads a byte and writes four a value.
void decode(const std::uint8_t* codes, std::int64_t code_stride, const float* levels,
            int level_count, float* out, std::int64_t out_stride, std::int64_t lines,
            std::int64_t length) {
  const TableSize size = table_size(level_count);
  float padded[2 * kLanes] = {};
  if (size != TableSize::many) std::memcpy(padded, levels, level_count * sizeof(float));
  const float* table = size == TableSize::many ? levels : padded;
  const std::int64_t whole = length - length % kLanes;
  for (std::int64_t line = 0; line < lines; ++line) {
    const std::uint8_t* from = codes + line * code_stride;
    float* to = out + line * out_stride;
    for (std::int64_t i = 0; i < whole; i += kLanes) {
      store(look_up(size, table, hn::PromoteTo(kI, hn::LoadU(kCodes, from + i))), to + i);
    }
    for (std::int64_t i = whole; i < length; ++i) to[i] = levels[from[i]];
  }
}

std::uint8_t largest_code(const std::uint8_t* codes, std::int64_t count) {
  const hn::ScalableTag<std::uint8_t> bytes;
  constexpr std::int64_t kBytes = hn::MaxLanes(bytes);
  const std::int64_t whole = count - count % kBytes;
  auto largest = hn::Zero(bytes);
  for (std::int64_t i = 0; i < whole; i += kBytes) {
    largest = hn::Max(largest, hn::LoadU(bytes, codes + i));
  }
  std::uint8_t lanes[kBytes];
  hn::StoreU(largest, bytes, lanes);
  std::uint8_t result = 0;
  for (const std::uint8_t lane : lanes) result = most(result, lane);
  for (std::int64_t i = whole; i < count; ++i) result = most(result, codes[i]);
  return result;
}

Spread spread(const float* values, std::int64_t count) {
  const auto live = [&](V x, std::int64_t i)
                        SPANSTEP_LAMBDA { return Wide(first_lanes(x, least(kLanes, count - i))); };
  const auto n = static_cast<double>(count);
  Wide sum;
  for (std::int64_t i = 0; i < count; i += kLanes) sum.add(live(load(values + i), i));
  const auto mean = static_cast<float>(sum.total() / n);
  // Halved, so that the difference of two finite values is finite.
  Wide offsets;
  Wide squares;
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const Wide offset = live(hn::MulAdd(load(values + i), splat(0.5F), splat(-0.5F * mean)), i);
    offsets.add(offset);
    squares.add_square(offset);
  }
  const double drift = offsets.total() / n;
  return {mean,
          static_cast<float>(2 * __builtin_sqrt(most(squares.total() / n - drift * drift, 0.0)))};
}

void squash(float* values, std::int64_t count, float center, float width) {
  const V limit = splat(20);  // tanh is 1 long before this, and the quotient may be infinite.
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const V x = hn::Div(hn::Sub(load(values + i), splat(center)), splat(width));
    store(hn::Tanh(kF, hn::Min(hn::Max(x, hn::Neg(limit)), limit)), values + i);
  }
}

}  // namespace

const LutKernels kLutKernels = {sort, refine, encode, decode, largest_code, spread, squash};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
