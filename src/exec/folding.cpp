#include "exec/folding.h"

#include <algorithm>
#include <numeric>

#include "exec/grid.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

constexpr std::array kAxisRoles = {"stack", "fan-out", "fan-in"};

void check_array_rank(std::int64_t rank, const Subject& subject) {
  if (rank < 0 || rank > kMaxRank)
    fail(subject, ": rank is ", rank, ", but must be 0 to ", kMaxRank);
}

std::span<const std::int64_t> sides_of(const Array& array) {
  return std::span(array.shape).first(array.rank);
}

std::uint64_t magnitude(std::int64_t stride) {
  return stride < 0 ? -static_cast<std::uint64_t>(stride) : static_cast<std::uint64_t>(stride);
}

}  // namespace

Array array_of(const ConstView& view, bool is_writable, const Subject& subject) {
  if (view.rank == 0 && view.data == nullptr) return {};
  check_readable(view, subject, Float64::taken);
  Array array(const_cast<void*>(view.data), view.dtype, std::span(view.shape).first(view.rank),
              std::span(view.strides).first(view.rank));
  array.writable = is_writable;
  return array;
}

Axes axes_of(const ConstView& view) { return view.rank == 3 ? Axes{{1}, {0}} : Axes(); }

Folding::Folding(const Array& weights, const Axes& axes, const Subject& subject)
    : rank_(weights.rank) {
  check_array_rank(rank_, subject);
  check_sides(sides_of(weights), subject);
  for (int axis = 0; axis < rank_; ++axis) axes_[axis].side = weights.shape[axis];
  const int reach = std::max(rank_, 1);
  for (const int role : {0, 1}) {
    for (const int axis : role == 0 ? axes.stack : axes.fan_out) {
      if (axis < -reach || axis >= reach)
        fail(subject, ": its ", kAxisRoles[role], " axis is ", axis, ", but it has rank ", rank_);
      int& into = axes_[axis < 0 ? axis + reach : axis].into;
      if (into != 2)
        fail(subject, ": axis ", axis, " is named twice, as ", kAxisRoles[into], " and as ",
             kAxisRoles[role]);
      into = role;
    }
  }
  if (rank_ < 2) {
    axes_[0].into = 2;
    return;
  }
  folded_rank_ = axes.stack.empty() ? 2 : 3;

  std::vector<int> innermost_first(rank_);
  std::iota(innermost_first.begin(), innermost_first.end(), 0);
  std::ranges::sort(innermost_first, {}, [&](int axis) {
    return std::pair(axes_[axis].into == 2 ? magnitude(weights.strides[axis]) : 0, -axis);
  });
  Extents steps = {1, 1, 1};
  for (const int axis : innermost_first) {
    Axis& own = axes_[axis];
    own.step = steps[own.into];
    steps[own.into] *= own.side;
  }
}

bool Folding::is_in_order() const {
  const Axis* last = nullptr;
  for (const Axis& axis : axes()) {
    if (axis.side == 1) continue;
    if (last != nullptr && std::pair(axis.into, -axis.step) < std::pair(last->into, -last->step))
      return false;
    last = &axis;
  }
  return true;
}

std::vector<std::int64_t> Folding::shape() const {
  std::vector<std::int64_t> sides(rank_);
  std::ranges::transform(axes(), sides.begin(), &Axis::side);
  return sides;
}

Extents Folding::extent() const {
  Extents sides = {1, 1, 1};
  for (const Axis& axis : axes()) sides[axis.into] *= axis.side;
  return sides;
}

std::optional<View> Folding::fold(const Array& array, const Subject& subject) const {
  check_array_rank(array.rank, subject);
  if (!std::ranges::equal(sides_of(array), axes(), {}, {}, &Axis::side)) {
    fail(subject, ": shape is ", shape_text(sides_of(array)), ", but the weights' is ",
         shape_text(shape()));
  }
  const Extents sides = extent();
  Extents strides = {sides[1] * sides[2], sides[2], 1};
  for (int axis = 0; axis < rank_; ++axis) {
    if (axes_[axis].side > 1 && axes_[axis].step == 1)
      strides[axes_[axis].into] = array.strides[axis];
  }
  for (int axis = 0; axis < rank_ && volume(sides) > 0; ++axis) {
    const Axis& own = axes_[axis];
    std::int64_t needed = 0;
    if (own.side > 1 && (__builtin_mul_overflow(strides[own.into], own.step, &needed) ||
                         needed != array.strides[axis]))
      return {};
  }
  View view(array.data, array.dtype, folded_rank_, {}, {});
  std::copy_n(sides.end() - folded_rank_, folded_rank_, view.shape.begin());
  std::copy_n(strides.end() - folded_rank_, folded_rank_, view.strides.begin());
  return view;
}

Array Folding::unflattened(const Array& flat) const {
  if (flat.rank != 1 || rank_ == 1 || flat.shape[0] != volume(extent())) return flat;
  std::array<std::int64_t, kMaxRank + 1> sides = {};
  std::ranges::transform(axes(), sides.begin(), &Axis::side);
  Array array(flat.data, flat.dtype, std::span(sides).first(rank_));
  for (std::int64_t& stride : array.strides) stride *= flat.shape[0] > 1 ? flat.strides[0] : 1;
  array.writable = flat.writable;
  return array;
}

Array Folding::dense(void* data, DType dtype) const {
  const Extents sides = extent();
  const Extents strides = {sides[1] * sides[2], sides[2], 1};
  Array array;
  array.data = data;
  array.dtype = dtype;
  array.rank = rank_;
  for (int axis = 0; axis < rank_; ++axis) {
    array.shape[axis] = axes_[axis].side;
    array.strides[axis] = axes_[axis].step * strides[axes_[axis].into];
  }
  return array;
}

Folding Folding::repeated(std::int64_t count) const {
  Folding result = *this;
  std::ranges::copy(axes(), result.axes_.begin() + 1);
  result.axes_[0] = {count, folded_rank_ == 1 ? 1 : 0, extent()[0]};
  ++result.rank_;
  return result;
}

Folding Folding::collapsed(int folded_axis) const {
  Folding result = *this;
  for (Axis& axis : result.axes_) {
    if (axis.into == folded_axis) axis.side = 1;
  }
  return result;
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

Array::Array(void* first, DType type, Sides sides, Sides steps)
    : data(first), dtype(type), rank(static_cast<int>(sides.size())) {
  check_array_rank(std::ssize(sides), {"array"});
  check_sides(sides, {"array"});
  if (!steps.empty() && steps.size() != sides.size())
    fail("array: it has ", sides.size(), " sides, but ", steps.size(), " strides");
  std::int64_t dense = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    shape[axis] = sides[axis];
    strides[axis] = steps.empty() ? dense : steps[axis];
    dense *= sides[axis];
  }
}

}  // namespace spanstep
