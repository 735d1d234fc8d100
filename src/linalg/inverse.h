// The inverse of a symmetric positive definite matrix, by its Cholesky factor.
//
// With A = R^T R and the lower triangle M = R^-T, the inverse is M^T M. R above the diagonal and M
// below it share one square, and come from one loop over bands of rows. With S[i, j] the sum of
// R[k, i]^T F[k, j] over the bands k above i, where F is that square:
//
//   M[i, i] = the M of the small matrix A[i, i] - S[i, i], found in the same way
//   R[i, j] = M[i, i] (A[i, j] - S[i, j])     to the right of it
//   M[i, j] = -M[i, i] S[i, j]                to the left of it
//
// So nearly all of the work is products.
#pragma once

#include "linalg/padding.h"

namespace spanstep::internal {

/// A = factor * matrix + shift * I, where the matrix is positive semidefinite and the shift
/// positive. No pivot can then be below the shift, so flooring them there only undoes rounding
/// errors, and the factorization cannot fail.
struct ShiftedMatrix {
  kernels::Matrix matrix;
  float factor = 1;
  float shift = 0;
};

/// The work comes in phases, one after another, whose tasks may run in any order or at once.
class Inversion {
 public:
  /// The floats of scratch that it needs.
  static std::int64_t scratch_size(std::int64_t side);

  Inversion() = default;
  /// The rows of `a.matrix` must have room for whole leaves.
  Inversion(Isa isa, const ShiftedMatrix& a, std::int64_t side, float* scratch);

  [[nodiscard]] std::int64_t phases() const { return 1 + (bands_ > 1 ? bands_ : 0); }
  [[nodiscard]] std::int64_t tasks(std::int64_t phase) const { return phase == 0 ? 1 : bands_ - 1; }
  /// Of one phase, in the units of `Threads::run`.
  [[nodiscard]] std::int64_t phase_cost() const { return band_ * side_ * divide_up(side_, 128); }
  void run(std::int64_t phase, std::int64_t task) const;
  void run_all() const;

  /// After the last phase, this product gives the inverse.
  [[nodiscard]] kernels::Product inverse(const kernels::Matrix& out) const;

 private:
  [[nodiscard]] std::int64_t size_at(std::int64_t start) const {
    return std::min(band_, side_ - start);
  }
  kernels::Matrix reduce(std::int64_t row, std::int64_t column) const;
  void solve_diagonal(std::int64_t row) const;
  void solve_beside(std::int64_t row, std::int64_t column) const;

  const kernels::MatrixKernels* kernels_ = nullptr;
  ShiftedMatrix a_;
  float least_pivot_ = 0;
  std::int64_t side_ = 0;
  std::int64_t band_ = 0;  ///< It follows the side alone, since the bits depend on it.
  std::int64_t bands_ = 0;
  kernels::Matrix factors_;     ///< R and M.
  kernels::Matrix panel_;       ///< One band of A - S.
  kernels::Matrix leaf_panel_;  ///< The same for the inversion of a block on the diagonal.
};

/// The stride of a square whose rows have room for whole leaves.
constexpr std::int64_t leaf_stride(std::int64_t side) {
  return padded_stride(round_up(side, kernels::kLeaf));
}

}  // namespace spanstep::internal
