// Products of the row-major float32 scratch matrices that Muon orthogonalizes.
//
// Both sides of every matrix are padded to whole patches. Padding may hold anything: it reaches
// only the padding of a result. A thin matrix has a stride below `kPatch`, so the padding of each
// of its rows is the rows after it.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"

namespace spanstep::internal::kernels {

/// The side of a patch: a row of one is a cache line.
inline constexpr std::int64_t kPatch = 16;

/// A sum is taken in short passes, which are added in float32 up to this depth. The error of such a
/// sum grows with its length, and the iteration magnifies it a thousandfold.
inline constexpr std::int64_t kStretch = 2048;

/// The side of the squares along the diagonal of a triangular operand, within which its zeros are
/// stored. Beyond them the other triangle is not read, and may hold anything.
inline constexpr std::int64_t kLeaf = 32;

/// Which operand of a product is lower triangular, as it is stored.
enum class Lower { neither, a, b };

struct Matrix {
  float* data = nullptr;
  std::int64_t stride = 0;
};

/// Rows [row, row_end) and columns [column, column_end) of a result, all multiples of `kPatch`.
struct Region {
  std::int64_t row = 0;
  std::int64_t row_end = 0;
  std::int64_t column = 0;
  std::int64_t column_end = 0;
};

/// out = alpha * a * b + beta * addend + diagonal * I, where `out` is none of the others.
struct Product {
  Matrix out = {};
  Matrix a = {};
  Matrix b = {};
  std::int64_t depth = 0;  ///< The true one, without padding.
  bool a_transposed = false;
  /// The result is known to be symmetric: patches above the diagonal are not computed, but
  /// written along with their mirror images.
  bool symmetric = false;
  /// For float32 alone. Regions must then begin at multiples of `kLeaf`.
  Lower lower = Lower::neither;
  bool adds = false;  ///< a * b is added to what `out` holds, before `alpha`. For float32 alone.
  float alpha = 1;
  Matrix addend = {};  ///< Optional.
  float beta = 0;
  const float* column_betas = nullptr;  ///< Optional: in place of `beta`, one for each column.
  float diagonal = 0;
  bool round_bf16 = false;  ///< Rounds the product, the addend's term and their sum.
  /// Optional: room shaped like `out`, where stretches of the depth are added in double.
  double* totals = nullptr;
};

/// out = factor * in + diagonal * I, or its transpose.
struct Scaling {
  Matrix out = {};
  Matrix in = {};
  float factor = 1;
  bool transposed = false;
  bool round_bf16 = false;
  /// At most one of these: a further factor for each row of `out`, or for each column.
  const float* row_factors = nullptr;
  const float* column_factors = nullptr;
  float diagonal = 0;  ///< For squares.
};

/// An element of a result has the same bits whichever region computes it.
struct MatrixKernels {
  /// The faster of the two below on this instruction set. It alone takes a thin `out`.
  void (*multiply)(const Product& product, const Region& region);
  void (*multiply_highway)(const Product& product, const Region& region);
  void (*multiply_eigen)(const Product& product, const Region& region);
  void (*scale)(const Scaling& scaling, const Region& region);
  /// sums[i] = the sum of squares of row i, or of column i, for a patch's worth from `first` on.
  void (*square_sums)(const Matrix& matrix, bool of_columns, std::int64_t first,
                      std::int64_t length, float* sums);
  /// With `square` = R^T R, sets `out` to the lower triangle R^-T and zeros above it. Both have
  /// room for `kLeaf` by `kLeaf`, of which `side` count. No pivot is taken below `least_pivot`.
  void (*invert_leaf)(const Matrix& square, const Matrix& out, std::int64_t side,
                      float least_pivot);
};

SPANSTEP_DISPATCH(MatrixKernels, matrix_kernels)

}  // namespace spanstep::internal::kernels
