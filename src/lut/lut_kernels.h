// The quantizer's arithmetic on finite float32 values.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"

namespace spanstep::internal::kernels {

/// Kernels may read and write this many elements before and after a scratch array.
inline constexpr std::int64_t kLutMargin = 64;

inline constexpr int kMaxLevels = 256;

/// Arrays of `count` elements each, with margins.
struct SortScratch {
  float* values;
  std::uint32_t* keys;
  std::uint32_t* counts;
  std::uint32_t* pending;
};

struct Spread {
  float mean;
  float deviation;  ///< Of the population.
};

struct LutKernels {
  /// Writes `values` in ascending order to `sorted`. Both have margins.
  void (*sort)(const float* values, std::int64_t count, float* sorted, const SortScratch& scratch);
  /// Up to `steps` Lloyd steps on `level_count` ascending levels. It stops after a step that moves
  /// no level by more than `tolerance`. `sums` is scratch for count + 1 numbers.
  void (*refine)(const float* sorted, std::int64_t count, float* levels, int level_count,
                 std::int64_t steps, float tolerance, double* sums);
  /// Gives each value the code of its nearest level, the lower one on a tie. `level_count` is a
  /// power of two; `values` and `codes` have margins.
  void (*encode)(const float* values, std::int64_t count, const float* levels, int level_count,
                 std::uint8_t* codes);
  /// out[line][i] = levels[codes[line][i]], for codes below `level_count`.
  void (*decode)(const std::uint8_t* codes, std::int64_t code_stride, const float* levels,
                 int level_count, float* out, std::int64_t out_stride, std::int64_t lines,
                 std::int64_t length);
  std::uint8_t (*largest_code)(const std::uint8_t* codes, std::int64_t count);
  Spread (*spread)(const float* values, std::int64_t count);
  /// x <- tanh((x - center) / width), in an array with margins.
  void (*squash)(float* values, std::int64_t count, float center, float width);
};

SPANSTEP_DISPATCH(LutKernels, lut_kernels)

}  // namespace spanstep::internal::kernels
