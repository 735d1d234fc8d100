#include "engine/places.h"

#include "exec/views.h"
#include "simd/array_copy.h"

namespace spanstep::internal {

Places::Places(std::string_view name, const Array& weights, const Axes& axes)
    : name_(name), folding_(weights, axes, {"weights", name}) {
  const Subject subject = {"weights", name};
  operands_[0] = Operand().rebound(weights, folding_, Operand::Access::write, subject);
  const View& view = operands_[0].view();
  (view.data == nullptr ? check_shape : check_writable)(view, subject, Float64::taken);
  is_plain_ = view.data != nullptr && !operands_[0].is_copy();
}

Change Places::bind(Use use, const Array& array, const State& state) {
  const Subject subject = {kRoles.at(std::size_t(use)), name_};
  Operand& own = operands_.at(std::size_t(use));
  Operand next;
  if (array.data != nullptr || (array.rank > 0 && use != Use::weights)) {
    const auto access = use == Use::gradient ? Operand::Access::read : Operand::Access::write;
    next = own.rebound(array, folding_, access, subject);
  } else {
    View none = use == Use::weights ? weights() : View();
    none.data = nullptr;
    next = own;
    next.set(none);
  }
  const bool has_changed = !next.is_same(own) || next.view().data != own.view().data ||
                           (use == Use::gradient && is_sparse_);
  View shifted = own.view();
  shifted.data = next.view().data;
  const bool only_address = use == Use::gradient && is_plain_ && own.view().data != nullptr &&
                            !next.is_copy() && same_view(shifted, next.view());
  if (has_changed && use != Use::weights) {
    Binding wanted = step_views();
    if (use == Use::gradient) wanted = {wanted.weights, next.view(), wanted.output};
    if (use == Use::output) wanted.output = next.view();
    check_binding(wanted, state, name_);
  } else if (has_changed && array.data != nullptr) {
    check_writable(next.view(), subject, Float64::taken);
    if (array.dtype != weights().dtype)
      fail(subject, ": they are ", name_of(array.dtype), ", but must stay ",
           name_of(weights().dtype));
  }

  own = std::move(next);
  if (use == Use::gradient) {
    is_sparse_ = is_gradient_lent = false;
    is_gradient_writable_ = array.writable;
  }
  is_plain_ = !is_sparse_ && weights().data != nullptr && operand(Use::output).view().rank == 0 &&
              std::ranges::none_of(operands_, &Operand::is_copy);
  return !has_changed ? Change::none : only_address ? Change::gradient_address : Change::any;
}

void Places::bind_rows(std::span<const std::int64_t> rows, const Gradient& values, const Rule& rule,
                       const State& state) {
  const Subject subject = {"gradient", name_};
  const ConstView& view = values.view;
  if (weights().rank != 2 || !folding_.is_in_order()) {
    fail(subject,
         ": sparse rows need one matrix whose first axis is its fan-out, but the weights are ",
         shape_text(folding_.shape()));
  }
  check_shape(view, subject, Float64::taken);
  if (view.rank != 2 || view.shape[0] != std::ssize(rows) || view.shape[1] != weights().shape[1]) {
    fail(subject, ": shape is ", shape_text(view), ", but for ", rows.size(), " rows must be [",
         rows.size(), ", ", weights().shape[1], ']');
  }
  const Binding wanted = {weights(), view, operand(Use::output).view(), true, rows.data()};
  sums_.prepare(rule, wanted, name_);
  check_binding(wanted, state, name_);

  operands_[std::size_t(Use::gradient)].set(
      {const_cast<void*>(view.data), view.dtype, 2, view.shape, view.strides});
  rows_ = rows.data();
  is_sparse_ = true;
  is_plain_ = is_gradient_lent = false;
  is_gradient_writable_ = values.writable;
}

Binding Places::step_views() const {
  return {weights(), operand(Use::gradient).view(), operand(Use::output).view(), is_sparse_, rows_};
}

Binding Places::callers_views() const {
  const auto& [weights, gradient, output] = operands_;
  return {weights.callers_memory(), gradient.callers_memory(), output.callers_memory()};
}

void Places::check_bound() const {
  if (weights().data == nullptr && weights().size() > 0)
    fail(Subject{"weights", name_}, ": none are bound; call set_weights_array first");
}

void Places::check_gradient_writable() const {
  if (operand(Use::gradient).view().rank > 0 && !is_gradient_writable_)
    fail("zero_grad: the ", Subject{"gradient", name_}, " was bound as const");
}

void Places::exchange(Use use, Direction direction, Isa isa) const {
  exchange_copy(operand(use), folding_, direction, isa);
}

void Places::read_gradient(BoundParam& work, Isa isa) {
  exchange(Use::gradient, Direction::from_view, isa);
  if (is_sparse_) sums_.merge(step_views(), isa, name_, work);
}

}  // namespace spanstep::internal
