// Packed codes, and products with them.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"
#include "spanstep/dtype.h"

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
  /// Brings floats into the finite range of `dtype`, so that a copy to it gives no infinity. They
  /// need no padding.
  void (*saturate)(float* values, std::int64_t count, DType dtype);
};

SPANSTEP_DISPATCH(PageKernels, page_kernels)

}  // namespace spanstep::internal::kernels
