#include "engine/job.h"

#include "engine/state_check.h"
#include "exec/overlap.h"
#include "exec/views.h"
#include "linalg/newton_schulz.h"

namespace spanstep::internal {
namespace {

void check_beside_weights(const ConstView& view, const ConstView& weights, const Subject& subject) {
  if (!same_shape(view, weights)) {
    fail(subject, ": shape is ", shape_text(view), ", but the weights' is ", shape_text(weights));
  }
  if (overlaps(view, weights)) fail(subject, ": it shares memory with the weights");
}

bool is_none(const ConstView& view) { return view.rank == 0 && view.data == nullptr; }

Tiling row_tiling(const Job& job) {
  const std::int64_t columns = std::min(job.extent[2], kRowPart);
  std::int64_t rows = kBoxValues / columns;
  if (job.by_columns) {
    // Tall boxes make long runs in memory, but a box that is copied must fit the copy.
    const bool in_place =
        job.gradient.strides[2] == 1 && job.weights.strides[2] == 1 && job.target.strides[2] == 1;
    rows = std::min(in_place ? kCrossValues / columns / 16 * 16 : rows, kernels::kMaxCrossRows);
  }
  return {job.extent, {kBoxValues / (job.extent[1] * job.extent[2]), rows, columns}};
}

/// Makes the lines of an element rule as long as the operands allow.
Extents join_grids(Job& job) {
  std::array<Grid*, 9> grids = {};
  std::size_t count = 0;
  for (Grid* grid : {&job.gradient, &job.first, &job.second, &job.weights, &job.target, &job.master,
                     &job.first_slots, &job.second_slots}) {
    if (grid->data != nullptr) grids.at(count++) = grid;
  }
  const bool rounds = job.first.dtype != DType::f32 ||
                      (job.target.dtype != DType::f32 && job.master.data == nullptr);
  if (rounds) grids.at(count++) = &job.index;
  Extents extent = job.oriented(job.extent);
  join_axes(extent, std::span(grids).first(count));
  return extent;
}

}  // namespace

void check_binding(const Binding& binding, const State& state, std::string_view name) {
  if (!is_none(binding.gradient)) {
    check_readable(binding.gradient, {"gradient", name});
    check_beside_weights(binding.gradient, binding.weights, {"gradient", name});
  }
  if (!is_none(binding.output)) {
    const Subject subject = {"output", name};
    check_writable(binding.output, subject);
    check_beside_weights(binding.output, binding.weights, subject);
    if (!same_view(binding.output, binding.gradient) &&
        overlaps(binding.output, binding.gradient)) {
      fail(subject, ": it shares memory with the gradient without being the same view");
    }
  }
  check_apart(binding.weights, state, {"weights", name}, name);
  check_apart(binding.gradient, state, {"gradient", name}, name);
  check_apart(binding.output, state, {"output", name}, name);
}

Extents piece_of(const Iteration& iteration, const Extents& extent, const Shard* shard) {
  const std::int64_t rows = shard == nullptr ? extent[1] : shard->whole[1];
  if (iteration.tile_size == 0) return {1, rows / iteration.head_splits, extent[2]};
  return {1, std::min(iteration.tile_size, extent[1]), std::min(iteration.tile_size, extent[2])};
}

Job::Job(const Plan& rule_plan, const Binding& binding, const State& state, const Shard* shard) {
  if (binding.gradient.rank == 0) return;
  plan = &rule_plan;
  extent = extent_of(binding.weights);
  if (volume(extent) == 0) return;
  const Method& method = plan->method;
  by_columns = is_column_major(state[method.first]);
  writes_change = binding.output.rank > 0;

  const auto of_state = [&](std::string_view name) {
    const View* view = find_tensor(state, name);
    return view == nullptr ? Grid() : grid_of(*view, by_columns);
  };
  gradient = grid_of(binding.gradient, by_columns);
  first = of_state(method.first);
  second = of_state(kSecondMoment);
  weights = grid_of(binding.weights, by_columns);
  target = writes_change ? grid_of(binding.output, by_columns) : weights;
  if (!writes_change) master = of_state(kMaster);
  const Extents whole = shard == nullptr ? extent : shard->whole;
  whole_rows = whole[1];
  index = grid_of({nullptr, DType::f32, 3, extent, {whole[1] * whole[2], whole[2], 1}}, by_columns);
  if (shard != nullptr) first_index = row_major_index(whole, shard->first);
  sweep = Sweep(binding.gradient);

  if (method.memory.capacity > 0) {
    const View& buffer = state[kFirstSlots];
    first_slots = grid_of(first_slot(buffer, binding.weights), by_columns);
    if (method.memory.both_in_bf16) {
      second_slots = grid_of(first_slot(state[kSecondSlots], binding.weights), by_columns);
    }
    slots.pitch = extent[0] * buffer.strides[0];
    priorities = static_cast<float*>(state[kPriorities].data);
  }

  if (method.iteration.row_norm_beta) row_moments = static_cast<float*>(state[kRowMoments].data);

  switch (method.unit) {
    case Method::Unit::element:
      tiling = Tiling::of_volume(join_grids(*this));
      box_cost = volume(tiling.tile()) * (1 + method.memory.capacity / 4);
      break;
    case Method::Unit::row:
      tiling = row_tiling(*this);
      box_cost = volume(tiling.tile());
      break;
    case Method::Unit::piece:
      tiling = Tiling(extent, piece_of(method.iteration, extent, shard));
      box_cost = iteration_cost(method.iteration, tiling.tile());
      break;
  }
}

}  // namespace spanstep::internal
