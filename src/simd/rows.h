// What the kernel of a rule that scales whole rows is given beside its block.
#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

/// Each row is looked at twice: to update its state and measure it, then to move it.
enum class RowPass { both, measure, apply };

/// What a row rule measures, in double.
struct RowSums {
  static constexpr int kCount = 4;
  double values[kCount];
};

/// The most rows in a block whose lines are columns.
inline constexpr std::int64_t kMaxCrossRows = 192;

struct Rows {
  RowPass pass = RowPass::both;
  bool across = false;    ///< The block's lines are columns. The bits are the same either way.
  std::int64_t rows = 0;  ///< Of the whole matrix.
  std::int64_t columns = 0;
  RowSums* sums = nullptr;  ///< Per row: written by `measure`, read by `apply`.
  std::int64_t sums_stride = 0;
};

using RowKernel = void(const Block& block, const Rows& rows);

}  // namespace spanstep::internal::kernels
