// Packed codes, and products with them.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"
#include "simd/strided_rows.h"

namespace spanstep::internal::kernels {

/// Rows of codes, packed from the lowest bit of 32-bit words on.
struct Coded {
  StridedRows<const std::uint32_t> words = {};
  std::int64_t length = 0;  ///< The codes in a row.
  int bits = 0;
  const float* levels = nullptr;
  const std::uint16_t* half_levels = nullptr;  ///< The same in f16, if that is exact.
};

struct PageKernels {
  /// Fills whole words; bits past the last code are zero.
  void (*pack)(const std::uint8_t* codes, std::int64_t count, int bits, std::uint32_t* words);
  void (*expand)(const Coded& coded, FloatMatrix out);
  /// out[n][i] += sum over r of weights[n][r] * coded[r][i], where `out` is padded.
  void (*mix)(const Coded& coded, ConstFloatMatrix weights, FloatMatrix out);
  /// out[n][r] += sum over i of queries[n][i] * coded[r][i], where `queries` can be read for `kPad`
  /// floats past its end.
  void (*score)(const Coded& coded, ConstFloatMatrix queries, FloatMatrix out);
};

SPANSTEP_DISPATCH(PageKernels, page_kernels)

}  // namespace spanstep::internal::kernels
