// The shapes of scratch matrices.
#pragma once

#include <algorithm>

#include "base/memory.h"
#include "linalg/matrix_kernels.h"

namespace spanstep::internal {

constexpr std::int64_t padded(std::int64_t side) { return round_up(side, kernels::kPatch); }

/// An odd number of cache lines spreads a column over all sets of the cache.
constexpr std::int64_t padded_stride(std::int64_t side) {
  return padded(side) <= 2 * kernels::kPatch ? padded(side) : padded(side) | kernels::kPatch;
}

/// Up to this length, padding a short side costs too little memory to avoid.
inline constexpr std::int64_t kLongestPadded = 256;

/// Whether the short side goes without padding, which would take more room than the values.
constexpr bool is_thin(std::int64_t rows, std::int64_t columns) {
  return 2 * std::min(rows, columns) <= kernels::kPatch && std::max(rows, columns) > kLongestPadded;
}

constexpr std::int64_t stride_of(std::int64_t rows, std::int64_t columns) {
  return is_thin(rows, columns) && columns < rows ? columns : padded_stride(columns);
}

/// The part of a matrix that begins at this element.
constexpr kernels::Matrix submatrix(const kernels::Matrix& matrix, std::int64_t row,
                                    std::int64_t column) {
  return {matrix.data + row * matrix.stride + column, matrix.stride};
}

}  // namespace spanstep::internal
