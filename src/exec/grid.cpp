#include "exec/grid.h"

#include <array>

namespace spanstep::internal {

Extents extent_of(const ConstView& view) {
  Extents extent = {1, 1, view.rank > 0 ? 1 : 0};
  for (int axis = 0; axis < view.rank; ++axis) extent[3 - view.rank + axis] = view.shape[axis];
  return extent;
}

Grid grid_of(const ConstView& view, bool by_columns) {
  Grid grid = {static_cast<std::byte*>(const_cast<void*>(view.data)), view.dtype, {}};
  Extents extent = extent_of(view);
  if (volume(extent) == 0) return grid;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1) grid.strides[3 - view.rank + axis] = view.strides[axis];
  }
  if (by_columns) {
    grid.strides = swap_lines(grid.strides);
    extent = swap_lines(extent);
  }
  if (extent[2] == 1) grid.strides[2] = 1;
  return grid;
}

bool is_column_major(const ConstView& view) {
  const Grid grid = grid_of(view);
  return grid.strides[1] == 1 && grid.strides[2] != 1;
}

void join_axes(Extents& extent, std::span<const Grid* const> grids) {
  if (volume(extent) == 0) return;
  int inner = 2;
  for (int outer = 1; outer >= 0; --outer) {
    if (extent[outer] == 1) continue;
    const bool continues = std::all_of(grids.begin(), grids.end(), [&](const Grid* grid) {
      return grid->strides[outer] == extent[inner] * grid->strides[inner];
    });
    if (continues) {
      extent[inner] *= extent[outer];
      extent[outer] = 1;
    } else {
      inner = outer;
    }
  }
}

Tiling::Tiling(const Extents& extent, const Extents& tile) : extent_(extent) {
  for (int axis = 0; axis < 3; ++axis) {
    tile_[axis] = std::max<std::int64_t>(1, std::min(tile[axis], extent[axis]));
    counts_[axis] = divide_up(extent[axis], tile_[axis]);
  }
}

Tiling Tiling::of_volume(const Extents& extent, std::int64_t values) {
  if (volume(extent) == 0) return {};
  const std::int64_t lines = values / extent[2];
  return {extent, {lines / extent[1], lines, values}};
}

Sweep::Sweep(const ConstView& view) {
  const bool by_columns = is_column_major(view);
  grid = grid_of(view, by_columns);
  Extents extent = by_columns ? swap_lines(extent_of(view)) : extent_of(view);
  join_axes(extent, std::array<const Grid*, 1>{&grid});
  tiling = Tiling::of_volume(extent);
}

}  // namespace spanstep::internal
