// What Adafactor passes from stage to stage.
#pragma once

#include "exec/grid.h"
#include "rules/adafactor/adafactor_kernel.h"

namespace spanstep::internal {

/// All in the order of the walk. A task takes many lines, so that the sums across them stay few.
struct AdafactorCarry {
  static Tiling boxes_of(const Extents& extent, bool is_flat) {
    if (is_flat) return Tiling::of_volume(extent);
    const std::int64_t length = std::min<std::int64_t>(extent[2], 4096);
    return {extent,
            {kBoxValues / (extent[1] * extent[2]), std::max<std::int64_t>(128, kBoxValues / length),
             length}};
  }

  AdafactorCarry(Arena& arena, const Extents& sides, const Tiling& boxes, bool is_flat)
      : extent(sides),
        counts(boxes.counts()),
        pitch(round_up(extent[2], 16)),
        shared(arena.take<kernels::AdafactorFactors>(1)),
        task_sums(arena.take<kernels::AdafactorSums>(boxes.count())) {
    if (is_flat) return;
    line_sums = arena.take<double>(extent[0] * counts[2] * extent[1]);
    position_sums = arena.take<double>(extent[0] * counts[1] * pitch);
    line_factors = arena.take<std::byte>(extent[0] * extent[1] * std::int64_t{sizeof(double)});
    position_factors = arena.take<std::byte>(extent[0] * extent[2] * std::int64_t{sizeof(double)});
  }

  /// Each box along the lines has its own sums of them, and each box across them its own sums of
  /// the positions.
  [[nodiscard]] double* line_sums_of(std::int64_t matrix, std::int64_t box) const {
    return line_sums + (matrix * counts[2] + box) * extent[1];
  }
  [[nodiscard]] double* position_sums_of(std::int64_t matrix, std::int64_t box) const {
    return position_sums + (matrix * counts[1] + box) * pitch;
  }

  Extents extent;
  Extents counts;
  std::int64_t pitch;
  kernels::AdafactorFactors* shared;  ///< The limit and the gain.
  kernels::AdafactorSums* task_sums;
  double* line_sums = nullptr;
  double* position_sums = nullptr;
  std::byte* line_factors = nullptr;
  std::byte* position_factors = nullptr;
};

}  // namespace spanstep::internal
