#include "optimizer/bindings.h"

#include "base/names.h"
#include "exec/views.h"

namespace spanstep::internal {

void Bindings::add(bool gradient_is_writable) {
  const std::size_t id = bound_.size();
  make_room(entries_, id + 1);
  make_room(bound_, id + 1);
  memory_.add();
  entries_.push_back({gradient_is_writable});
  bound_.emplace_back().identity = hash_name(catalog_.params[id].name);
  bound_[id].id = id;
  all_plain_ &= catalog_.params[id].binding.weights.data != nullptr;
  rebuild(id);
}

void Bindings::rebuild(std::size_t param) {
  const Parameter& own = catalog_.params[param];
  const Group& group = catalog_.group_of(own);
  BoundParam fresh(group.rule, group.precision, own.binding, own.state.tensors());
  fresh.continue_from(bound_[param]);
  bound_[param] = fresh;
}

void Bindings::follow(std::size_t param, std::function<Location()> locate) {
  entries_[param].locate = std::move(locate);
  all_plain_ = false;
}

void Bindings::relocate(std::span<const BoundParam> params) {
  if (all_plain_) return;
  for (const BoundParam& param : params) {
    const std::size_t id = param.id;
    if (!entries_[id].locate) continue;
    const Location now = entries_[id].locate();
    const Parameter& own = catalog_.params[id];
    set_weights(id, own.folding.fold(now.weights, {"weights", own.name}));
    set_grad(id, own.folding.fold(now.gradient.view, {"gradient", own.name}),
             now.gradient.writable);
  }
}

void Bindings::ready(std::span<BoundParam> params, bool to_move) {
  if (all_plain_) return;
  relocate(params);
  for (BoundParam& bound : params) {
    const Parameter& own = catalog_.params[bound.id];
    // Another rank's gradient may move it.
    if (to_move && (!bound.is_idle() || catalog_.execution->is_sharded())) own.check_bound();
    if (own.binding.is_sparse)
      entries_[bound.id].sparse.merge(own.binding, catalog_.isa, own.name, bound);
  }
}

void Bindings::ready_for_zeros() {
  relocate(bound_);
  for (std::size_t id = 0; id < bound_.size(); ++id) {
    const Parameter& own = catalog_.params[id];
    if (own.binding.is_sparse) rebuild(id);  // From the sums back to the caller's values.
    if (own.binding.gradient.rank > 0 && !entries_[id].gradient_is_writable)
      fail("zero_grad: the ", Subject{"gradient", own.name}, " was bound as const");
  }
  memory_.check_all();
}

void Bindings::set_grad(std::size_t param, const ConstView& gradient, bool writable) {
  const Binding& old = catalog_.params[param].binding;
  rebind(param, {old.weights, gradient, old.output});
  entries_[param].gradient_is_writable = writable;
}

void Bindings::set_grad_rows(std::size_t param, std::span<const std::int64_t> rows,
                             const Gradient& values) {
  const Parameter& own = catalog_.params[param];
  const View& weights = own.binding.weights;
  const Subject subject = {"gradient", own.name};
  if (catalog_.execution->is_sharded())
    fail_as(ErrorCode::unsupported, subject, ": a sharded optimizer takes no sparse rows");
  if (weights.rank != 2 || !own.folding.is_in_order()) {
    fail(subject,
         ": sparse rows need one matrix whose first axis is its fan-out, but the weights are ",
         shape_text(own.folding.shape()));
  }
  check_shape(values.view, subject, Float64::taken);
  if (values.view.rank != 2 || values.view.shape[0] != std::ssize(rows) ||
      values.view.shape[1] != weights.shape[1]) {
    fail(subject, ": shape is ", shape_text(values.view), ", but for ", rows.size(),
         " rows must be [", rows.size(), ", ", weights.shape[1], ']');
  }
  const Binding binding = {weights, values.view, own.binding.output, true, rows.data()};
  entries_[param].sparse.prepare(catalog_.group_of(own).rule, binding, own.name);
  rebind(param, binding);
  entries_[param].gradient_is_writable = values.writable;
  all_plain_ = false;
}

void Bindings::set_output(std::size_t param, const View& output) {
  Binding binding = catalog_.params[param].binding;
  binding.output = output;
  rebind(param, binding);
  catalog_.execution->param_changed(param);
}

void Bindings::set_weights(std::size_t param, const View& weights) {
  const View& old = catalog_.params[param].binding.weights;
  const Subject subject = {"weights", catalog_.params[param].name};
  check_writable(weights, subject, Float64::taken);
  if (!same_shape(weights, old) || weights.dtype != old.dtype) {
    fail(subject, ": the new view is ", name_of(weights.dtype), shape_text(weights),
         ", but must stay ", name_of(old.dtype), shape_text(old));
  }
  move_weights(param, weights);
}

void Bindings::unbind_weights(std::size_t param) {
  View none = catalog_.params[param].binding.weights;
  none.data = nullptr;
  move_weights(param, none);
  all_plain_ = false;
}

void Bindings::move_weights(std::size_t param, const View& weights) {
  if (same_view(weights, catalog_.params[param].binding.weights)) return;
  catalog_.params[param].binding.weights = weights;
  memory_.move_weights(param);
  rebuild(param);
}

void Bindings::rebind(std::size_t param, const Binding& binding) {
  Parameter& own = catalog_.params[param];
  check_binding(binding, own.state.tensors(), own.name);
  if (same_view(binding.gradient, own.binding.gradient) &&
      same_view(binding.output, own.binding.output) && !binding.is_sparse && !own.binding.is_sparse)
    return;
  own.binding = binding;
  memory_.rebind(param);
  rebuild(param);
}

}  // namespace spanstep::internal
