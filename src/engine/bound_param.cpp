#include "engine/bound_param.h"

#include <utility>

namespace spanstep::internal {

BoundParam::BoundParam(const Rule& options, const Precision& precision, const Binding& binding,
                       const State& tensors, const Shard* shard) {
  const Extents extent = extent_of(binding.weights);
  definition = &definition_of(options);
  sides = sides_of(binding.weights, shard);
  if (volume(extent) > 0) scratch = definition->scratch(options, sides);
  moves = binding.gradient.rank > 0;
  if (moves) rule = &options;
  if (!moves || volume(extent) == 0) return;

  // The walk follows the per-weight state, if there is any.
  is_sparse = binding.is_sparse;
  writes_change = binding.output.rank > 0;
  by_columns = is_column_major(binding.weights);
  const StateLayout layout(options, binding.weights, precision);
  narrow_count = layout.narrow_count;
  moment_type = precision.state_dtype == DType::bf16
                    ? DType::bf16
                    : arithmetic_type(options, binding.weights.dtype);
  bool is_first = true;
  layout.for_each(tensors, [&](std::size_t k, const StateSpec& spec, const View& view) {
    Grid grid = {static_cast<std::byte*>(view.data), view.dtype, {}};
    if (spec.is_per_weight()) {
      const View part = like_weights(spec, view, binding.weights);
      if (std::exchange(is_first, false)) by_columns = is_column_major(part);
      grid = grid_of(part, by_columns);
      state_stride = grid.strides[1];
    }
    if (spec.axes == StateSpec::Axes::slots) slot_pitch = extent[0] * view.strides[0];
    if (k < state.size()) {
      state[k] = grid;
      from_weights[k] = spec.start == StateSpec::Start::weights;
      if (!spec.witness.empty()) witness = static_cast<const double*>(tensors[spec.witness].data);
      state_count = static_cast<int>(k) + 1;
    } else if (k == StateLayout::kAverage) {
      average = grid;
    } else {
      master = grid;
    }
  });

  gradient = grid_of(binding.gradient, by_columns);
  weights = grid_of(binding.weights, by_columns);
  target = writes_change ? grid_of(binding.output, by_columns) : weights;
  const Extents& whole = sides.whole;
  index = grid_of({nullptr, DType::f32, 3, extent, {whole[1] * whole[2], whole[2], 1}}, by_columns);
  if (shard != nullptr) first_index = row_major_index(whole, shard->first);
  rounds_randomly =
      precision.state_dtype != DType::f32 ||
      (master.data == nullptr && (size_of(weights.dtype) == 2 || size_of(target.dtype) == 2));
  sweep = Sweep(binding.gradient);

  const RuleNeeds needs = definition->needs(options);
  needs_norm = needs.gradient_norm;
  tasks = definition->divide(*this);
  if (needs.whole == RuleNeeds::Whole::parameter) tasks.linked = tasks.boxes.count();
}

void BoundParam::list_rows(const std::int64_t* rows, const ConstView& values) {
  listed_rows = rows;
  gradient = grid_of(values, by_columns);
  sweep = Sweep(values);
  const Tiling boxes = Tiling::of_volume(extent_of(values), kBoxValues / 4);
  tasks = {boxes, 2 * volume(boxes.tile())};
}

Extents BoundParam::joined_extent() const {
  if (narrow_count > 0 && sides.own[2] % kernels::kNarrowBlock != 0) return sides.own;
  std::array<const Grid*, kernels::kMaxState + 6> grids = {&gradient, &weights, &target};
  std::size_t count = 3;
  if (master.data != nullptr) grids.at(count++) = &master;
  if (average.data != nullptr) grids.at(count++) = &average;
  if (rounds_randomly) grids.at(count++) = &index;
  // Those with no strides suit any join.
  for (const Grid& grid : std::span(state).first(state_count)) grids.at(count++) = &grid;
  Extents extent = oriented(sides.own);
  join_axes(extent, std::span(grids).first(count));
  return extent;
}

}  // namespace spanstep::internal
