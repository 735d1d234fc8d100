// What both implementations of the product do with a finished sum.
#pragma once

#include "kernels/convert.h"
#include "kernels/matrix_kernels.h"
#include "kernels/transpose.h"

namespace spanstep::kernels::SPANSTEP_ISA {

void multiply_eigen(const Product& product, const Region& region);

SPANSTEP_INLINE float* element(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  return matrix.data + row * matrix.stride + column;
}

/// to(column, row) = the transpose of the patch from(row, column).
SPANSTEP_INLINE void transpose_patch(const Matrix& from, const Matrix& to, std::int64_t row,
                                     std::int64_t column) {
  for (std::int64_t i = row; i < row + kPatch; i += kSquare) {
    for (std::int64_t j = column; j < column + kPatch; j += kSquare) {
      transpose_square(element(from, i, j), from.stride, element(to, j, i), to.stride);
    }
  }
}

/// Calls `body(i, j)` for each vector of a patch.
template <class Body>
SPANSTEP_INLINE void for_each_vector(std::int64_t row, std::int64_t column, Body body) {
  for (std::int64_t i = row; i < row + kPatch; ++i) {
    for (std::int64_t j = 0; j < kPatch; j += kLanes) body(i, column + j);
  }
}

/// Turns a patch of `out` from the bare product into the result.
SPANSTEP_INLINE void finish_patch(const Product& p, std::int64_t row, std::int64_t column) {
  const V alpha = splat(p.alpha);
  const V beta = splat(p.beta);
  const auto finish = [&](auto formula) SPANSTEP_LAMBDA {
    for_each_vector(row, column, [&](std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
      store(formula(hn::Mul(load(element(p.out, i, j)), alpha), i, j), element(p.out, i, j));
    });
  };
  const auto term = [&](std::int64_t i, std::int64_t j)
                        SPANSTEP_LAMBDA { return hn::Mul(load(element(p.addend, i, j)), beta); };
  if (p.round_bf16) {
    finish([&](V x, std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
      if (p.addend.data == nullptr) return round_bf16(x);
      return round_bf16(hn::Add(round_bf16(x), round_bf16(term(i, j))));
    });
  } else if (p.addend.data != nullptr) {
    finish([&](V x, std::int64_t i, std::int64_t j)
               SPANSTEP_LAMBDA { return hn::Add(x, term(i, j)); });
  } else if (p.alpha != 1) {
    finish([](V x, std::int64_t, std::int64_t) SPANSTEP_LAMBDA { return x; });
  }
  if (row == column && p.diagonal != 0) {
    for (std::int64_t i = row; i < row + kPatch; ++i) *element(p.out, i, i) += p.diagonal;
  } else if (row != column && p.symmetric) {
    transpose_patch(p.out, p.out, row, column);
  }
}

}  // namespace spanstep::kernels::SPANSTEP_ISA
