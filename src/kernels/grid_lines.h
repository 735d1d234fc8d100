// From the runtime's grids to the kernels' operands. For callers of kernels, not for kernel files.
#pragma once

#include "kernels/memory_kernels.h"
#include "runtime/grid.h"

namespace spanstep {

inline kernels::Lines lines_at(const Grid& grid, const Extents& at) {
  return {grid.address(at), grid.dtype, grid.strides[1], grid.strides[2]};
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

}  // namespace spanstep
