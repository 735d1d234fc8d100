// What both implementations of the product do with a finished sum.
#pragma once

#include "linalg/matrix_kernels.h"
#include "simd/convert.h"
#include "simd/transpose.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

void multiply_eigen(const Product& product, const Region& region);

SPANSTEP_INLINE float* element(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  return matrix.data + row * matrix.stride + column;
}

/// to(column, row) = the transpose of the patch from(row, column).
SPANSTEP_INLINE void transpose_patch(const Matrix from, const Matrix to, std::int64_t row,
                                     std::int64_t column) {
  for (std::int64_t i = row; i < row + kPatch; i += kSquare) {
    for (std::int64_t j = column; j < column + kPatch; j += kSquare) {
      transpose_square(element(from, i, j), from.stride, element(to, j, i), to.stride);
    }
  }
}

/// out = change(in, i, j) for each vector of a patch, where i and j count within the patch.
template <class Change>
SPANSTEP_INLINE void map_patch(const Matrix in, const Matrix out, std::int64_t row,
                               std::int64_t column, Change change) {
  const float* from = element(in, row, column);
  float* to = element(out, row, column);
#pragma GCC unroll 2
  for (std::int64_t i = 0; i < kPatch; ++i, from += in.stride, to += out.stride) {
#pragma GCC unroll 4
    for (std::int64_t j = 0; j < kPatch; j += kLanes) store(change(load(from + j), i, j), to + j);
  }
}

/// Turns a patch of `out` from the bare product into the result.
SPANSTEP_INLINE void finish_patch(const Product& p, std::int64_t row, std::int64_t column) {
  // Row i of the identity starts i before the 1.
  static constexpr float kOne[2 * kPatch] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
  const V alpha = splat(p.alpha);
  const V beta = splat(p.beta);
  const V diagonal = splat(row == column ? p.diagonal : 0);
  const Matrix addend = p.addend;
  const auto bare = [&](V x, std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
    return hn::MulAdd(x, alpha, hn::Mul(load(kOne + kPatch - i + j), diagonal));
  };
  if (addend.data != nullptr || p.round_bf16) {
    const bool rounds = p.round_bf16;
    map_patch(p.out, p.out, row, column, [&](V x, std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
      const V term = addend.data == nullptr
                         ? hn::Zero(kF)
                         : hn::Mul(load(element(addend, row + i, column + j)), beta);
      return rounds ? round_bf16(hn::Add(round_bf16(bare(x, i, j)), round_bf16(term)))
                    : hn::Add(bare(x, i, j), term);
    });
  } else if (p.alpha != 1 || p.diagonal != 0) {
    map_patch(p.out, p.out, row, column, bare);
  }
  if (row != column && p.symmetric) transpose_patch(p.out, p.out, row, column);
}

/// Moves a patch of `out` into the totals, and after the last stretch moves those back.
[[gnu::noinline]] inline void end_stretch(const Product& p, std::int64_t row, std::int64_t column,
                                          std::int64_t done) {
  for (std::int64_t i = row; i < row + kPatch; ++i) {
    float* sums = element(p.out, i, column);
    double* totals = p.totals + i * p.out.stride + column;
    for (std::int64_t j = 0; j < kPatch; ++j) {
      totals[j] = (done > kStretch ? totals[j] : 0) + sums[j];
      sums[j] = done == p.depth ? static_cast<float>(totals[j]) : 0;
    }
  }
}

/// Follows each pass that has added to a patch of `out`. The depth up to `done` is summed.
SPANSTEP_INLINE void end_pass(const Product& p, std::int64_t row, std::int64_t column,
                              std::int64_t done) {
  if (p.totals != nullptr && (done == p.depth || done % kStretch == 0))
    end_stretch(p, row, column, done);
  if (done == p.depth) finish_patch(p, row, column);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
