#pragma once

#include "linalg/padding.h"
#include "spanstep/dtype.h"

namespace spanstep::internal {

/// The side of a region whose operands stay in L2 while it is computed.
inline constexpr std::int64_t kLargestRegion = 128;

/// `MatrixKernels::scale` for a thin matrix, which has no padding to read or write.
inline void scale_thin(const kernels::Scaling& s, const kernels::Region& region) {
  for (std::int64_t i = region.row; i < region.row_end; ++i) {
    for (std::int64_t j = region.column; j < region.column_end; ++j) {
      float x = s.factor * s.in.data[s.transposed ? j * s.in.stride + i : i * s.in.stride + j];
      if (s.row_factors != nullptr) x *= s.row_factors[i];
      if (s.column_factors != nullptr) x *= s.column_factors[j];
      s.out.data[i * s.out.stride + j] = s.round_bf16 ? to_float(to_bf16(x)) : x;
    }
  }
}

/// Cuts results into regions, one task each. `Runner` has isa(), workers() and
/// run(count, cost, body), which calls body(task) for each task.
template <class Runner>
struct MatrixEngine {
  const Runner& runner;

  void multiply(const kernels::Product& product, std::int64_t rows, std::int64_t columns) const {
    for_each_region(rows, columns, divide_up(product.depth, 64),
                    [&](const kernels::Region& region) {
                      kernels::matrix_kernels(runner.isa()).multiply(product, region);
                    });
  }

  void scale(const kernels::Scaling& scaling, std::int64_t rows, std::int64_t columns) const {
    for_each_region(rows, columns, 1, [&](const kernels::Region& region) {
      if (!is_thin(rows, columns))
        return kernels::matrix_kernels(runner.isa()).scale(scaling, region);
      scale_thin(scaling, {region.row, std::min(rows, region.row_end), region.column,
                           std::min(columns, region.column_end)});
    });
  }

  /// sums[i] = the sum of squares of row i, or of column i. `sums` has room for whole patches.
  void square_sums(const kernels::Matrix& matrix, bool of_columns, std::int64_t count,
                   std::int64_t length, float* sums) const {
    runner.run(divide_up(count, kernels::kPatch), count * length, [&](std::int64_t task) {
      kernels::matrix_kernels(runner.isa())
          .square_sums(matrix, of_columns, task * kernels::kPatch, length, sums);
    });
  }

  template <class Body>
  void for_each_region(std::int64_t rows, std::int64_t columns, std::int64_t cost_per_value,
                       Body body, std::int64_t least_side = kernels::kPatch) const {
    rows = padded(rows);
    columns = padded(columns);
    if (runner.workers() == 1 && std::max(rows, columns) <= kLargestRegion) {
      return runner.run(1, 0, [&](std::int64_t) { body(kernels::Region{0, rows, 0, columns}); });
    }
    const auto count = [&](std::int64_t side) {
      return divide_up(rows, side) * divide_up(columns, side);
    };
    std::int64_t side = kLargestRegion;
    while (side > least_side && count(side) < 16 * (runner.workers() - 1)) side /= 2;
    const std::int64_t across = divide_up(columns, side);
    runner.run(count(side), rows * columns * cost_per_value, [&](std::int64_t task) {
      const std::int64_t row = task / across * side;
      const std::int64_t column = task % across * side;
      body(kernels::Region{row, std::min(rows, row + side), column,
                           std::min(columns, column + side)});
    });
  }
};

}  // namespace spanstep::internal
