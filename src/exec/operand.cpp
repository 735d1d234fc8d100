#include "exec/operand.h"

#include <algorithm>
#include <cstdlib>

#include "exec/grid.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

/// Checks the array as `check_readable` or `check_writable` would, and returns its `place`.
View checked_place(const Array& array, Operand::Access access, const Subject& subject) {
  struct Run {
    std::int64_t side = 1;
    std::int64_t stride = 0;
  };
  std::array<Run, kMaxRank> runs = {};
  for (int axis = 0; axis < array.rank; ++axis) {
    check_readable({array.data, array.dtype, 1, {array.shape[axis]}, {array.strides[axis]}},
                   subject, Float64::taken);
    if (array.shape[axis] > 1) runs.at(axis) = {array.shape[axis], array.strides[axis]};
  }
  std::ranges::sort(runs, {}, [](const Run& run) { return std::abs(run.stride); });

  std::array<Run, kMaxRank> joined = {};  // The innermost first.
  int count = 0;
  for (const Run& run : runs) {
    if (run.side == 1) continue;
    if (count > 0 && run.stride == joined.at(count - 1).side * joined.at(count - 1).stride) {
      joined.at(count - 1).side *= run.side;
    } else {
      joined.at(count++) = run;
    }
  }
  const View place(array.data, array.dtype, 3, {joined[2].side, joined[1].side, joined[0].side},
                   {joined[2].stride, joined[1].stride, joined[0].stride});
  if (access == Operand::Access::read) return place;
  check_writable(place, subject, Float64::taken);
  std::int64_t reach = 0;
  for (int i = 0; i < count; ++i) {
    if (i >= 3 && std::abs(joined.at(i).stride) <= reach)
      fail(subject, ": the array may overlap itself; each stride must pass over all smaller ones");
    reach += (joined.at(i).side - 1) * std::abs(joined.at(i).stride);
  }
  return place;
}

}  // namespace

Operand Operand::rebound(const Array& array, const Folding& folding, Access access,
                         const Subject& subject) const {
  if (access == Access::write && !array.writable) fail(subject, ": the array is const");
  Operand result;
  result.room_ = room_;
  if (const std::optional<View> view = folding.fold(array, subject)) {
    result.view_ = result.place_ = *view;
    return result;
  }
  void* copy = nullptr;
  if (array.data != nullptr) {
    result.place_ = checked_place(array, access, subject);
    result.array_ = array;
    const auto bytes = static_cast<std::size_t>(volume(folding.extent()) * size_of(array.dtype));
    if (!room_ || room_->span().size() < bytes)
      result.room_ = std::make_shared<Buffer>(bytes, subject, Buffer::Fill::none);
    copy = result.room_->span().data();
  }
  result.view_ = folding.fold(folding.dense(copy, array.dtype), subject).value_or(View());
  return result;
}

bool Operand::is_same(const Operand& other) const {
  return same_view(place_, other.place_) && is_copy() == other.is_copy() &&
         (!is_copy() || array_.strides == other.array_.strides);
}

}  // namespace spanstep::internal
