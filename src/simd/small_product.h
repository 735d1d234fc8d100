// Products of small matrices in float32, for the quantizer and the KV cache. Nothing is packed, as
// the operands are in the L1 or L2 cache already.
#pragma once

#include "simd/convert.h"
#include "simd/lanes.h"
#include "simd/strided_rows.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

SPANSTEP_INLINE V load_floats(const float* from) { return load(from); }
SPANSTEP_INLINE V load_floats(const BFloat16* from) { return load_bf16(from); }
SPANSTEP_INLINE V load_floats(const Float16* from) { return load_f16(from); }

/// The `kRows` rows by `kVectors` vectors of a b that start at `row` and `column`, summed in
/// registers.
template <int kRows, int kVectors, class T>
SPANSTEP_INLINE void multiply_tile(ConstFloatMatrix a, StridedRows<const T> b, FloatMatrix out,
                                   Output output, std::int64_t row, std::int64_t column) {
  V sums[kRows][kVectors];
  const auto each_sum = [&](auto action) SPANSTEP_LAMBDA {
    unrolled<kRows * kVectors>([&](int i) SPANSTEP_LAMBDA {
      action(sums[i / kVectors][i % kVectors],
             out[row + i / kVectors] + column + i % kVectors * kLanes);
    });
  };
  each_sum([&](V& sum, const float* at)
               SPANSTEP_LAMBDA { sum = output == Output::add ? load(at) : hn::Zero(kF); });
  for (std::int64_t k = 0; k < b.rows; ++k) {
    unrolled<kVectors>([&](int j) SPANSTEP_LAMBDA {
      const V x = load_floats(b[k] + column + j * kLanes);
      unrolled<kRows>([&](int i) SPANSTEP_LAMBDA {
        sums[i][j] = hn::MulAdd(splat(a[row + i][k]), x, sums[i][j]);
      });
    });
  }
  each_sum([&](V& sum, float* at) SPANSTEP_LAMBDA { store(sum, at); });
}

/// Rows [first, end) of a b, `kRows` at a time. A strip of b's columns serves them all from L1.
template <int kRows, class T>
[[gnu::noinline]] void multiply_in_tiles(ConstFloatMatrix a, StridedRows<const T> b,
                                         FloatMatrix out, Output output, std::int64_t first,
                                         std::int64_t end) {
  // Enough sums to hide the latency of their additions, and few enough to leave registers free.
  constexpr int kVectors = kRows <= 2 || kLanes == 16 ? 4 : 2;
  std::int64_t column = 0;
  for (; column + (kVectors - 1) * kLanes < b.columns; column += kVectors * kLanes) {
    for (std::int64_t row = first; row < end; row += kRows)
      multiply_tile<kRows, kVectors>(a, b, out, output, row, column);
  }
  for (; column < b.columns; column += kLanes) {
    for (std::int64_t row = first; row < end; row += kRows)
      multiply_tile<kRows, 1>(a, b, out, output, row, column);
  }
}

/// out = a b, or out += a b. It has `a.rows` rows and `b.columns` columns, and each sum runs over
/// b's rows from the first on. The rows of b are read, and those of `out` written, in whole
/// vectors.
template <class T>
SPANSTEP_INLINE void small_product(ConstFloatMatrix a, StridedRows<const T> b, FloatMatrix out,
                                   Output output) {
  const std::int64_t whole = a.rows / 4 * 4;
  if (whole > 0) multiply_in_tiles<4>(a, b, out, output, 0, whole);
  if (a.rows - whole == 3) multiply_in_tiles<3>(a, b, out, output, whole, a.rows);
  if (a.rows - whole == 2) multiply_in_tiles<2>(a, b, out, output, whole, a.rows);
  if (a.rows - whole == 1) multiply_in_tiles<1>(a, b, out, output, whole, a.rows);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
