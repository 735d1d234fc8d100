// Products of float32 matrices, computed in 16-bit integers.
//
// A line is a row of the left operand, or a column of the right. Each run of a line is scaled to a
// norm at which no sum of products can leave int32, and rounded. The sums are exact, and are scaled
// back in float32.
#pragma once

#include "linalg/matrix_kernels.h"

namespace spanstep::internal::kernels {

/// The depth that shares one scale. The runs of a few patches fit L1, and shorter runs are finer.
inline constexpr std::int64_t kRun = 256;
static_assert(kStretch % kRun == 0);

/// An operand in integers.
struct Packed {
  /// [run][patch of lines][pair along the depth][line], with two int16 in each.
  std::int32_t* pairs = nullptr;
  float* units = nullptr;       ///< [run][line]: what an integer 1 stands for.
  std::int64_t lines = 0;       ///< With padding.
  std::int64_t depth = 0;       ///< Without.
  std::int64_t first_line = 0;  ///< A product may take the lines from here on as its operand.
};

/// Null where integers would be slower than float32.
struct IntegerKernels {
  /// Packs the columns of `in`, or its rows. The region's rows are whole runs of the depth, and its
  /// columns are lines.
  void (*pack)(const Matrix& in, bool of_rows, const Packed& out, const Region& region);
  /// As `MatrixKernels::multiply`, given the product's operands packed.
  void (*multiply)(const Product& product, const Packed& a, const Packed& b, const Region& region);
  /// The same bits, for a CPU that `has_dot_product`. Only AVX-512 has other code for it.
  decltype(multiply) multiply_vnni;
};

SPANSTEP_DISPATCH(IntegerKernels, integer_kernels)

}  // namespace spanstep::internal::kernels
