#include "optimizer/bindings.h"

#include "base/names.h"
#include "exec/views.h"
#include "simd/array_copy.h"

namespace spanstep::internal {

void Bindings::add(const Operand& weights, bool gradient_is_writable) {
  const std::size_t id = bound_.size();
  make_room(entries_, id + 1);
  make_room(bound_, id + 1);
  memory_.add();
  entries_.push_back({{weights}, gradient_is_writable});
  bound_.emplace_back().identity = hash_name(catalog_.params[id].name);
  bound_[id].id = id;
  all_plain_ &= weights.view().data != nullptr && !weights.is_copy();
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

void Bindings::refresh(std::span<const BoundParam> params) {
  if (all_plain_) return;
  for (const BoundParam& param : params) {
    const std::size_t id = param.id;
    if (entries_[id].locate) {
      const Location now = entries_[id].locate();
      bind(id, Use::weights, now.weights);
      bind(id, Use::gradient, now.gradient.view, now.gradient.writable);
    }
    exchange_copy(operand(id, Use::weights), catalog_.params[id].folding, Direction::from_view,
                  catalog_.isa);
  }
}

void Bindings::ready(std::span<BoundParam> params, bool to_move) {
  if (all_plain_) return;
  refresh(params);
  for (BoundParam& bound : params) {
    const Parameter& own = catalog_.params[bound.id];
    // Another rank's gradient may move it.
    if (to_move && (!bound.is_idle() || catalog_.execution->is_sharded())) {
      own.check_bound();
      if (own.binding.output.rank > 0 && own.state.has_average_in(own.binding.weights)) {
        fail(Subject{"weights", own.name},
             ": they hold their average, and a step with an output cannot turn them back");
      }
    }
    exchange_copy(operand(bound.id, Use::gradient), own.folding, Direction::from_view,
                  catalog_.isa);
    if (own.binding.is_sparse)
      entries_[bound.id].sparse.merge(own.binding, catalog_.isa, own.name, bound);
  }
}

void Bindings::write_back(std::size_t param, Use use) {
  if (all_plain_) return;
  exchange_copy(operand(param, use), catalog_.params[param].folding, Direction::to_view,
                catalog_.isa);
}

void Bindings::ready_for_zeros() {
  refresh(bound_);
  for (std::size_t id = 0; id < bound_.size(); ++id) {
    const Parameter& own = catalog_.params[id];
    if (own.binding.is_sparse) rebuild(id);  // From the sums back to the caller's values.
    if (own.binding.gradient.rank > 0 && !entries_[id].gradient_is_writable)
      fail("zero_grad: the ", Subject{"gradient", own.name}, " was bound as const");
  }
  memory_.check_all();
}

void Bindings::bind_rows(std::size_t param, std::span<const std::int64_t> rows,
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
  check_binding(binding, own.state.tensors(), own.name);
  const ConstView& view = values.view;
  commit(param, Use::gradient,
         Operand({const_cast<void*>(view.data), view.dtype, 2, view.shape, view.strides}), binding);
  entries_[param].gradient_is_writable = values.writable;
  all_plain_ = false;
}

void Bindings::unbind_weights(std::size_t param) {
  Binding binding = catalog_.params[param].binding;
  binding.weights.data = nullptr;
  commit(param, Use::weights, Operand(binding.weights), binding);
  all_plain_ = false;
}

void Bindings::take(std::size_t param, Use use, const Operand& next) {
  const Parameter& own = catalog_.params[param];
  Binding binding = own.binding;
  if (use == Use::weights) {
    const Subject subject = {"weights", own.name};
    check_writable(next.view(), subject, Float64::taken);
    if (!same_shape(next.view(), binding.weights) || next.view().dtype != binding.weights.dtype) {
      fail(subject, ": the new view is ", name_of(next.view().dtype), shape_text(next.view()),
           ", but must stay ", name_of(binding.weights.dtype), shape_text(binding.weights));
    }
    binding.weights = next.view();
  } else {
    if (use == Use::gradient) binding = {binding.weights, next.view(), binding.output};
    if (use == Use::output) binding.output = next.view();
    check_binding(binding, own.state.tensors(), own.name);
  }
  commit(param, use, next, binding);
}

void Bindings::commit(std::size_t param, Use use, const Operand& next, const Binding& binding) {
  Parameter& own = catalog_.params[param];
  const bool is_dense = !binding.is_sparse && !own.binding.is_sparse;
  const bool is_same = same_view(binding.weights, own.binding.weights) &&
                       same_view(binding.gradient, own.binding.gradient) &&
                       same_view(binding.output, own.binding.output);
  operand(param, use) = next;
  all_plain_ &= !next.is_copy() && binding.output.rank == 0;
  if (is_same && is_dense && !next.is_copy()) return;
  own.binding = binding;
  if (use == Use::weights) own.places.weights = next.place();
  if (use == Use::gradient) own.places.gradient = next.place();
  if (use == Use::output) own.places.output = next.place();
  use == Use::weights ? memory_.move_weights(param) : memory_.rebind(param);
  if (use == Use::output) catalog_.execution->param_changed(param);
  rebuild(param);
}

}  // namespace spanstep::internal
