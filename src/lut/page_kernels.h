// Packed codes, products with them, and the arithmetic of the KV cache.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"

namespace spanstep::internal::kernels {

/// Float arrays that these kernels take are padded to multiples of this in their last axis. The
/// padding is written, and what it held reaches only other padding.
inline constexpr std::int64_t kPad = 16;

/// Rows of values: codes packed from the lowest bit of 32-bit words on, or else plain floats.
struct Coded {
  const void* data = nullptr;
  std::int64_t stride = 0;  ///< Words or floats from row to row.
  std::int64_t rows = 0;
  std::int64_t length = 0;
  int bits = 0;  ///< 0 for floats, whose rows are padded.
  const float* levels = nullptr;
  const std::uint16_t* half_levels = nullptr;  ///< The same in f16, if that is exact.
};

/// A small matrix with any strides.
struct Factors {
  const float* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
};

struct PageKernels {
  /// A divisor of `kPad`. The `width` below need only be a multiple of this.
  std::int64_t lanes;

  /// Fills whole words; bits past the last code are zero.
  void (*pack)(const std::uint8_t* codes, std::int64_t count, int bits, std::uint32_t* words);
  void (*expand)(const Coded& coded, float* out, std::int64_t out_stride);
  /// out[n][i] += sum over r of weights[n][r] * coded[r][i]
  void (*mix)(const Coded& coded, const Factors& weights, std::int64_t count, float* out,
              std::int64_t out_stride);
  /// out[n][r] += sum over i of queries[n][i] * coded[r][i], where `queries` is padded and has
  /// contiguous rows.
  void (*score)(const Coded& coded, const Factors& queries, std::int64_t count, float* out,
                std::int64_t out_stride);

  /// Mixes the `dim` rows of a [dim, width] array by a fixed orthogonal matrix, or by its inverse.
  void (*rotate)(float* rows, std::int64_t dim, std::int64_t width, bool inverse);
  /// rows[c][t] = rows[c][t] * factors[c] + offsets[c], either of which may be null.
  void (*adjust_rows)(float* rows, std::int64_t dim, std::int64_t width, const float* factors,
                      const float* offsets);
  /// rows[c][t] *= factors[t]
  void (*scale_columns)(float* rows, std::int64_t dim, std::int64_t width, const float* factors);
  /// sums[t] = sum over c of a[c][t] * b[c][t]
  void (*column_dots)(const float* a, const float* b, std::int64_t dim, std::int64_t width,
                      float* sums);
  /// x <- exp(x - top), where top is the greatest of the old one and all x. Returns the sum.
  float (*soften)(float* scores, std::int64_t count, float* top);
};

SPANSTEP_DISPATCH(PageKernels, page_kernels)

}  // namespace spanstep::internal::kernels
