// From the runtime's grids to the kernels' operands. For callers of kernels, not for kernel files.
#pragma once

#include "exec/grid.h"
#include "simd/memory_kernels.h"

namespace spanstep::internal {

inline kernels::Lines lines_at(const Grid& grid, const Extents& at) {
  return {grid.address(at), grid.dtype, grid.strides[1], grid.strides[2]};
}

enum class Direction { from_view, to_view };

/// Between a view's elements with the row-major indices [begin, end) and an array of them.
inline void copy_dense(const kernels::MemoryKernels& memory, const ConstView& view,
                       std::int64_t begin, std::int64_t end, std::byte* array, DType dtype,
                       Direction direction) {
  const Grid grid = grid_of(view);
  for_each_run(extent_of(view), begin, end, [&](const Box& box) {
    for (Extents at = box.first; at[0] < box.first[0] + box.size[0]; ++at[0]) {
      kernels::Lines from = lines_at(grid, at);
      kernels::Lines to = {array, dtype, box.size[2]};
      if (direction == Direction::to_view) std::swap(from, to);
      memory.copy(from, to, box.size[1], box.size[2]);
      array += box.size[1] * box.size[2] * size_of(dtype);
    }
  });
}

/// Of one box of a sweep.
inline double sum_squares(const kernels::MemoryKernels& memory, const Sweep& sweep,
                          std::int64_t index) {
  const Box box = sweep.tiling.box(index);
  double sum = 0;
  for (Extents at = box.first; at[0] < box.first[0] + box.size[0]; ++at[0]) {
    sum += memory.sum_squares(lines_at(sweep.grid, at), box.size[1], box.size[2]);
  }
  return sum;
}

}  // namespace spanstep::internal
