// Gradients whose structure is hard on sums, or on an orthogonalization.
#pragma once

#include <spanstep/optimizer.h>

#include "support/tensor.h"

namespace test {

/// In the first four, rounding errors all lean one way.
enum class Kind {
  constant,
  signs,                  ///< Rank 1, with equal magnitudes.
  constant_and_diagonal,  ///< One large singular value, and the others equal.
  few_values,             ///< Rank 2, from factors of -1, 0 and 1.
  rank_one,
  low_rank,   ///< Up to 24.
  power_law,  ///< Singular values near 1 / k.
  diagonal,
  outliers,  ///< Gaussian, with one value in a thousand 100 times as large.
  gaussian,
};

inline constexpr std::array kKinds = {Kind::constant,   Kind::signs,    Kind::constant_and_diagonal,
                                      Kind::few_values, Kind::rank_one, Kind::low_rank,
                                      Kind::power_law,  Kind::diagonal, Kind::outliers,
                                      Kind::gaussian};

/// For a matrix.
Values gradient_of(Kind kind, const Shape& shape);

/// The weights after one step from zero, laid out as given.
Values update_of(const spanstep::Rule& rule, const Tensor& gradient, const Shape& shape,
                 const spanstep::OptimizerOptions& options = {.threads = 1},
                 Layout layout = Layout::row_major);

}  // namespace test
