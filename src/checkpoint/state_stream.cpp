#include "checkpoint/state_stream.h"

#include "exec/views.h"

namespace spanstep::internal::checkpoint {

Folding stored_axes(const Folding& declared, const StateSpec& spec, const State& state) {
  switch (spec.axes) {
    case StateSpec::Axes::weights:
      return declared;
    case StateSpec::Axes::slots:
      return declared.repeated(spec.count);
    case StateSpec::Axes::rows:
      return declared.collapsed(2);
    case StateSpec::Axes::columns:
      return declared.collapsed(1);
    case StateSpec::Axes::flat_rows:
    case StateSpec::Axes::blocks:
    case StateSpec::Axes::fixed:
      break;
  }
  return Folding(state[spec.name].size());
}

const char* order_of(const Parameter& param) {
  const View& seen = param.weights();
  const Folding& declared = param.places.folding();
  const auto [count, rows, columns] = extent_of(seen);
  const bool has_equal_sides =
      (rows > 1 && (rows == columns || rows == count)) || (count > 1 && count == columns);
  if (!has_equal_sides || std::ssize(declared.axes()) != seen.rank) return nullptr;
  return param.is_view ? "rule" : declared.is_in_order() ? nullptr : "host";
}

std::string blocks_of(const Parameter& param) {
  // A block is 32 neighbors along the fan-in, and scales follow the rule's order of rows.
  std::string places;
  for (const Folding::Axis& axis : param.places.folding().axes())
    places += axis.side > 1 ? text(' ', axis.into, ':', axis.step) : "";
  return shape_text(extent_of(param.weights())) +
         (param.places.folding().is_in_order() ? "" : places);
}

std::optional<StateStream::Part> StateStream::part_of(const Parameter& param, const StateSpec& spec,
                                                      std::size_t number) const {
  if (stand_in != nullptr)
    return number == 0 ? std::optional(Part{(*stand_in)[spec.name]}) : std::nullopt;
  if (spec.name.empty()) return number == 0 ? std::optional(Part{param.weights()}) : std::nullopt;
  const std::span<const StatePart> parts = param.state.parts();
  if (number >= parts.size()) return {};
  const StatePart& part = parts[number];
  return Part{part.tensors[spec.name], part.shard.first, part.shard.rank, part.is_here};
}

void StateStream::copy_permuted(const Part& part, const Folding& folding, std::int64_t begin,
                                std::int64_t end, DType stored, Direction direction) const {
  std::span<const Folding::Axis> axes = folding.axes();
  while (axes.back().side == 1) axes = axes.first(axes.size() - 1);
  const Folding::Axis inner = axes.back();
  const Extents sides = extent_of(part.view);
  const Grid grid = grid_of(part.view);

  // A run along the innermost stored axis is a strided run along one folded axis.
  for (std::int64_t index = begin, length = 0; index < end; index += length) {
    length = std::min(inner.side - index % inner.side, end - index);
    Extents at = {-part.first[0], -part.first[1], -part.first[2]};
    std::int64_t rest = index;
    for (auto axis = axes.rbegin(); axis != axes.rend(); rest /= (axis++)->side) {
      at[axis->into] += rest % axis->side * axis->step;
    }
    const std::int64_t skipped = divide_up(std::max<std::int64_t>(-at[inner.into], 0), inner.step);
    at[inner.into] += skipped * inner.step;
    if (skipped >= length || !std::ranges::equal(at, sides, [](std::int64_t i, std::int64_t side) {
          return i >= 0 && i < side;
        }))
      continue;
    kernels::Lines from = {grid.address(at), grid.dtype, 0, grid.strides[inner.into] * inner.step};
    kernels::Lines to = {&buffer()[(index - begin + skipped) * size_of(stored)], stored};
    if (direction == Direction::to_view) std::swap(from, to);
    kernels::memory_kernels(catalog_.isa)
        .copy(
            from, to, 1,
            std::min(length - skipped, divide_up(sides[inner.into] - at[inner.into], inner.step)));
  }
}

}  // namespace spanstep::internal::checkpoint
