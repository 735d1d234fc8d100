#include "engine/state_check.h"

#include <algorithm>

#include "engine/state_layout.h"
#include "exec/overlap.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

void check_off_weights(const ConstView& view, const ConstView& weights, const Subject& subject) {
  if (overlaps(view, weights)) fail(subject, ": it shares memory with the weights");
}

bool is_none(const ConstView& view) { return view.rank == 0 && view.data == nullptr; }

/// Kernels walk all per-weight tensors with one stride, and all slots with one pitch.
void check_strides(const StateLayout& layout, const State& state, const ConstView& weights,
                   std::string_view name) {
  std::string_view leader;
  bool by_columns = false;
  Extents strides = {};
  const View* slots = nullptr;
  layout.for_each(state, [&](std::size_t, const StateSpec& spec, const View& view) {
    const Subject subject = {spec.name, name};
    if (!spec.is_per_weight()) {
      if (!same_view(view, row_major(view))) fail(subject, ": it must be contiguous");
      return;
    }
    const View part = like_weights(spec, view, weights);
    if (leader.empty()) {
      leader = spec.name;
      by_columns = is_column_major(part);
      strides = grid_of(part, by_columns).strides;
    }
    const Grid grid = grid_of(part, by_columns);
    const bool has_slots = spec.axes == StateSpec::Axes::slots;
    if (layout.narrow_count > 0 && (by_columns || grid.strides[2] != 1))
      fail(subject, ": with state_dtype i8, its rows must be contiguous");
    if (grid.strides[2] != 1) fail(subject, ": its rows or its columns must be contiguous");
    // Slots are walked matrix by matrix, so theirs may be padded.
    if (grid.strides[1] != strides[1] || (!has_slots && grid.strides != strides)) {
      fail(subject, ": its strides differ from ", leader, "'s");
    }
    if (!has_slots) return;
    if (slots != nullptr && view.shape[0] > 1 && view.strides[0] != slots->strides[0]) {
      fail(subject, ": its strides differ from those of the other slots");
    }
    slots = &view;
  });
}

void check_same_shape(const ConstView& view, const ConstView& weights, const Subject& subject) {
  if (!same_shape(view, weights)) {
    fail(subject, ": shape is ", shape_text(view), ", but the weights' is ", shape_text(weights));
  }
}

}  // namespace

void check_binding(const Binding& binding, const State& state, std::string_view name) {
  if (!is_none(binding.gradient)) {
    check_readable(binding.gradient, {"gradient", name}, Float64::taken);
    ConstView listed = binding.weights;
    if (binding.is_sparse) listed.shape[0] = binding.gradient.shape[0];
    check_same_shape(binding.gradient, listed, {"gradient", name});
  }
  if (!is_none(binding.output)) {
    const Subject subject = {"output", name};
    check_writable(binding.output, subject, Float64::taken);
    if (binding.is_sparse) fail(subject, ": a step by sparse rows cannot have one");
    check_same_shape(binding.output, binding.weights, subject);
    if ((binding.output.dtype == DType::f64) != (binding.weights.dtype == DType::f64)) {
      fail(subject, ": it is ", name_of(binding.output.dtype), " and the weights are ",
           name_of(binding.weights.dtype), ", but both or neither must be f64");
    }
  }
  check_places(binding, state, name);
}

void check_places(const Binding& binding, const State& state, std::string_view name) {
  if (!is_none(binding.gradient))
    check_off_weights(binding.gradient, binding.weights, {"gradient", name});
  if (!is_none(binding.output)) {
    const Subject subject = {"output", name};
    check_off_weights(binding.output, binding.weights, subject);
    if (!same_view(binding.output, binding.gradient) && overlaps(binding.output, binding.gradient))
      fail(subject, ": it shares memory with the gradient without being the same view");
  }
  check_apart(binding.weights, state, {"weights", name}, name);
  check_apart(binding.gradient, state, {"gradient", name}, name);
  check_apart(binding.output, state, {"output", name}, name);
}

void check_state(const State& given, const Rule& rule, const ConstView& weights,
                 const Precision& precision, std::string_view name) {
  const State needed(rule, weights, precision);
  const std::span<const StateTensor> tensors = given.tensors();
  for (const StateTensor& tensor : tensors)
    check_writable(tensor.view, {tensor.name, name}, Float64::taken_with_codes);
  if (!same_tensors(given, needed)) {
    fail(Subject{"state", name}, ": it holds ", tensors_text(given), ", but the rule needs ",
         tensors_text(needed));
  }
  if (weights.size() == 0) return;
  check_strides({rule, weights, precision}, given, weights, name);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (const StateTensor& other : tensors.first(i)) {
      if (overlaps(tensors[i].view, other.view)) {
        fail(Subject{tensors[i].name, name}, ": it shares memory with ", other.name);
      }
    }
  }
}

void check_apart(const ConstView& view, const State& state, const Subject& subject,
                 std::string_view owner) {
  for (const StateTensor& tensor : state.tensors()) {
    if (tensor.view.data != nullptr && overlaps(view, tensor.view))
      fail(subject, ": it shares memory with ", Subject{tensor.name, owner});
  }
}

bool same_tensors(const State& a, const State& b) {
  return std::ranges::equal(a.tensors(), b.tensors(), [](const auto& x, const auto& y) {
    return x.name == y.name && x.view.dtype == y.view.dtype && same_shape(x.view, y.view);
  });
}

std::string tensors_text(const State& state) {
  std::string result;
  for (const auto& [label, view] : state.tensors()) {
    result += text(result.empty() ? "" : ", ", label, ' ', name_of(view.dtype), shape_text(view));
  }
  return result.empty() ? "nothing" : result;
}

}  // namespace spanstep::internal
