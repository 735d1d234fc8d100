#include "simd/array_copy.h"

namespace spanstep::internal {

void exchange_copy(const Operand& operand, const Folding& folding, Direction direction, Isa isa) {
  if (!operand.is_copy()) return;
  const Array& array = operand.array();
  const Array copy = operand.copy(folding);

  // The axes from the copy's innermost on, joined where they are one run in the array too.
  struct Run {
    std::int64_t side = 1;
    std::int64_t in_array = 1;
    std::int64_t in_copy = 1;
  };
  std::array<Run, kMaxRank> axes = {};
  for (int axis = 0; axis < array.rank; ++axis)
    axes.at(axis) = {array.shape[axis], array.strides[axis], copy.strides[axis]};
  std::ranges::sort(axes, {}, &Run::in_copy);
  std::array<Run, kMaxRank> runs = {};
  std::size_t count = 0;
  for (const Run& axis : axes) {
    if (axis.side == 1) continue;
    if (count > 0 && axis.in_array == runs.at(count - 1).side * runs.at(count - 1).in_array) {
      runs.at(count - 1).side *= axis.side;
    } else {
      runs.at(count++) = axis;
    }
  }

  const std::int64_t width = size_of(array.dtype);
  const std::int64_t area = runs[0].side * runs[1].side;
  for (std::int64_t first = 0; first < operand.view().size(); first += area) {
    std::int64_t offset = 0;
    for (const Run& run : std::span(runs).subspan(2))
      offset += first / run.in_copy % run.side * run.in_array;
    kernels::Lines from = {static_cast<std::byte*>(array.data) + offset * width, array.dtype,
                           runs[1].in_array, runs[0].in_array};
    kernels::Lines to = {static_cast<std::byte*>(copy.data) + first * width, array.dtype,
                         runs[0].side};
    if (direction == Direction::to_view) std::swap(from, to);
    kernels::memory_kernels(isa).copy(from, to, runs[1].side, runs[0].side);
  }
}

}  // namespace spanstep::internal
