// Binding the caller's memory to parameters that are registered.

#include "exec/views.h"
#include "optimizer/registry.h"

namespace spanstep::internal {

void Registry::follow(std::size_t param, std::function<Location()> locate) {
  params_[param].locate = std::move(locate);
  all_plain_ = false;
}

void Registry::relocate(std::span<const BoundParam> params) {
  if (all_plain_) return;
  for (const BoundParam& param : params) {
    const std::size_t id = param.id;
    if (!params_[id].locate) continue;
    const Location now = params_[id].locate();
    set_weights(id, fold(id, now.weights, "weights"));
    set_grad(id, fold(id, now.gradient.view, "gradient"), now.gradient.writable);
  }
}

void Registry::ready(std::span<BoundParam> params, bool to_move) {
  if (all_plain_) return;
  relocate(params);
  for (BoundParam& bound : params) {
    // Another rank's gradient may move it.
    if (to_move && (!bound.is_idle() || sharding_)) param(bound.id).check_bound();
    Parameter& entry = params_[bound.id];
    if (entry.binding.is_sparse) entry.sparse.merge(entry.binding, isa_, entry.name, bound);
  }
}

void Registry::set_grad(std::size_t param, const ConstView& gradient, bool writable) {
  Parameter& entry = params_[param];
  rebind(param, {entry.binding.weights, gradient, entry.binding.output});
  entry.gradient_is_writable = writable;
}

void Registry::set_grad_rows(std::size_t param, std::span<const std::int64_t> rows,
                             const Gradient& values) {
  Parameter& entry = params_[param];
  const Subject subject = {"gradient", entry.name};
  if (sharding_)
    fail_as(ErrorCode::unsupported, subject, ": a sharded optimizer takes no sparse rows");
  if (entry.binding.weights.rank != 2 || !entry.folding.is_in_order()) {
    fail(subject,
         ": sparse rows need one matrix whose first axis is its fan-out, but the weights are ",
         shape_text(entry.folding.shape()));
  }
  check_shape(values.view, subject, Float64::taken);
  if (values.view.rank != 2 || values.view.shape[0] != std::ssize(rows) ||
      values.view.shape[1] != entry.binding.weights.shape[1]) {
    fail(subject, ": shape is ", shape_text(values.view), ", but for ", rows.size(),
         " rows must be [", rows.size(), ", ", entry.binding.weights.shape[1], ']');
  }
  const Binding binding = {entry.binding.weights, values.view, entry.binding.output, true,
                           rows.data()};
  entry.sparse.prepare(groups_[entry.group].rule, binding, entry.name);
  rebind(param, binding);
  entry.gradient_is_writable = values.writable;
  all_plain_ = false;
}

void Registry::set_output(std::size_t param, const View& output) {
  Binding binding = params_[param].binding;
  binding.output = output;
  rebind(param, binding);
  if (sharding_) sharding_->agreement().param_changed(param);
}

void Registry::set_weights(std::size_t param, const View& weights) {
  const View& old = params_[param].binding.weights;
  const Subject subject = {"weights", params_[param].name};
  check_writable(weights, subject, Float64::taken);
  if (!same_shape(weights, old) || weights.dtype != old.dtype) {
    fail(subject, ": the new view is ", name_of(weights.dtype), shape_text(weights),
         ", but must stay ", name_of(old.dtype), shape_text(old));
  }
  move_weights(param, weights);
}

void Registry::unbind_weights(std::size_t param) {
  View none = params_[param].binding.weights;
  none.data = nullptr;
  move_weights(param, none);
  all_plain_ = false;
}

void Registry::move_weights(std::size_t param, const View& weights) {
  if (same_view(weights, params_[param].binding.weights)) return;
  params_[param].binding.weights = weights;
  memory_map_.move_weights(param);
  rebuild(param);
}

void Registry::rebind(std::size_t param, const Binding& binding) {
  Parameter& entry = params_[param];
  check_binding(binding, entry.state, entry.name);
  if (same_view(binding.gradient, entry.binding.gradient) &&
      same_view(binding.output, entry.binding.output) && !binding.is_sparse &&
      !entry.binding.is_sparse)
    return;
  entry.binding = binding;
  memory_map_.rebind(param);
  rebuild(param);
}

}  // namespace spanstep::internal
