// The form in which views are walked: always three axes, cut into boxes that become tasks.
// The axes are matrices, lines, and the elements along a line.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "base/memory.h"
#include "spanstep/view.h"

namespace spanstep::internal {

/// The most values in one box: large enough to amortize a task, small enough to copy within L2.
inline constexpr std::int64_t kBoxValues = 32768;

struct Grid {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  Extents strides = {};

  [[nodiscard]] std::int64_t offset(const Extents& at) const {
    return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2];
  }
  [[nodiscard]] std::byte* address(const Extents& at) const {
    return data + offset(at) * size_of(dtype);
  }
};

struct Box {
  Extents first = {};
  Extents size = {};
};

constexpr std::int64_t volume(const Extents& size) { return size[0] * size[1] * size[2]; }

constexpr Extents swap_lines(const Extents& axes) { return {axes[0], axes[2], axes[1]}; }

constexpr std::int64_t row_major_index(const Extents& extent, const Extents& at) {
  return (at[0] * extent[1] + at[1]) * extent[2] + at[2];
}

/// Calls `visit(box)` for the at most five boxes that hold the row-major indices [begin, end).
template <class Visit>
void for_each_run(const Extents& extent, std::int64_t begin, std::int64_t end, Visit visit) {
  const std::int64_t length = extent[2];
  const std::int64_t area = extent[1] * length;
  while (begin < end) {
    const std::int64_t left = end - begin;
    Box box = {{begin / area, begin % area / length, begin % length},
               {left / area, extent[1], length}};
    if (box.first[2] > 0 || left < length) {
      box.size = {1, 1, std::min(left, length - box.first[2])};
    } else if (box.first[1] > 0 || left < area) {
      box.size = {1, std::min(left / length, extent[1] - box.first[1]), length};
    }
    visit(box);
    begin += volume(box.size);
  }
}

/// [matrices, rows, columns]; a flat view is one row.
Extents extent_of(const ConstView& view);

/// Lines are rows, or columns if `by_columns`. A line of one element counts as contiguous.
Grid grid_of(const ConstView& view, bool by_columns = false);

/// Whether the columns are contiguous and the rows are not.
bool is_column_major(const ConstView& view);

/// Joins neighboring axes that are one run in every grid, which makes lines longer.
void join_axes(Extents& extent, std::span<const Grid* const> grids);

class Tiling {
 public:
  Tiling() = default;
  Tiling(const Extents& extent, const Extents& tile);

  /// Boxes of at most `values` values, made of whole lines and whole matrices where they fit.
  static Tiling of_volume(const Extents& extent, std::int64_t values = kBoxValues);

  /// An upper bound on the count of `of_volume`, for any extent of this many values.
  static std::int64_t most_boxes(std::int64_t values) { return 4 * values / kBoxValues + 1; }

  [[nodiscard]] std::int64_t count() const { return volume(counts_); }
  [[nodiscard]] const Extents& counts() const { return counts_; }
  [[nodiscard]] const Extents& tile() const { return tile_; }

  [[nodiscard]] Box box(std::int64_t index) const {
    Box result = {{}, tile_};
    for (int axis = 2; index > 0; --axis) {
      result.first[axis] = index % counts_[axis] * tile_[axis];
      result.size[axis] = std::min(tile_[axis], extent_[axis] - result.first[axis]);
      index /= counts_[axis];
    }
    return result;
  }

 private:
  Extents extent_ = {};
  Extents tile_ = {};
  Extents counts_ = {};
};

/// One view in the order of its memory, for work that may visit its elements in any order.
struct Sweep {
  Sweep() = default;
  explicit Sweep(const ConstView& view);

  /// Calls `visit(start, length)` for every line of one box.
  template <class Visit>
  void for_each_line(std::int64_t index, Visit visit) const {
    const auto [first, size] = tiling.box(index);
    for (std::int64_t matrix = first[0]; matrix < first[0] + size[0]; ++matrix) {
      for (std::int64_t line = first[1]; line < first[1] + size[1]; ++line) {
        visit(grid.address({matrix, line, first[2]}), size[2]);
      }
    }
  }

  /// Calls `visit(address)` for every element of one box.
  template <class Visit>
  void for_each_element(std::int64_t index, Visit visit) const {
    const std::int64_t step = grid.strides[2] * size_of(grid.dtype);
    for_each_line(index, [&](std::byte* start, std::int64_t length) {
      for (std::int64_t i = 0; i < length; ++i) visit(start + i * step);
    });
  }

  Grid grid;
  Tiling tiling;
};

/// Calls `holds(address)` for a view's elements, up to the end of a box in which one is false.
template <class Predicate>
bool all_elements(const ConstView& view, Predicate holds) {
  if (view.size() == 0) return true;
  const Sweep sweep(view);
  bool all = true;
  for (std::int64_t box = 0; all && box < sweep.tiling.count(); ++box)
    sweep.for_each_element(box, [&](std::byte* address) { all &= holds(address); });
  return all;
}

}  // namespace spanstep::internal
