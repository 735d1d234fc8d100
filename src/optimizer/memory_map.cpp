#include "optimizer/memory_map.h"

#include "exec/views.h"

namespace spanstep::internal {
namespace {

AddressRange range_of(const ConstView& view) {
  return view.data == nullptr ? AddressRange() : address_range(view);
}

/// Whether a step of all may write its output. If it is divided, another rank's gradient may.
bool writes_output(const Parameter& param) {
  const Binding views = param.places.step_views();
  return views.output.size() > 0 && (views.gradient.rank > 0 || !param.state.is_whole());
}

}  // namespace

void MemoryMap::resize() {
  for (; records_.size() > catalog_.params.size(); records_.pop_back()) {
    for (const RangeIndex::Handle& handle : records_.back().written) written_.erase(handle);
    outputs_.erase(records_.back().output);
  }
  make_room(records_, catalog_.params.size());
  while (records_.size() < catalog_.params.size())
    records_.push_back({.output = outputs_.add({}, records_.size())});
}

void MemoryMap::update(const Parameter& param, Change change) {
  Record& record = records_[param.slot];
  record.is_rebound = true;
  all_checked_ = outputs_checked_ = false;
  if (change == Change::gradient_address) return;
  const Binding memory = param.places.callers_views();
  const std::span<const StateTensor> state = param.state.tensors().tensors();
  record.written.reserve(1 + state.size());
  while (record.written.size() < 1 + state.size())
    record.written.push_back(written_.add({}, param.slot));

  bool has_moved = !same_view(std::exchange(record.weights, memory.weights), memory.weights);
  const bool is_new = std::exchange(record.id, param.id) != param.id;
  if (!is_new) weights_moved_ |= has_moved;
  for (std::size_t i = 0; i < record.written.size(); ++i) {
    const View view = i == 0 ? memory.weights : i <= state.size() ? state[i - 1].view : View();
    has_moved |= written_.move(record.written[i], range_of(view));
  }
  outputs_.move(record.output, range_of(memory.output));
  if (has_moved || is_new) ++revision_;
}

void MemoryMap::set_scratch(std::span<std::byte> scratch) {
  scratch_ = {scratch.data(), DType::bf16, 1, {std::ssize(scratch) / 2}, {1}};
  ++revision_;
  all_checked_ = false;
}

void MemoryMap::check_free(const ConstView& view, std::string_view role, const Parameter& param,
                           bool against_weights) const {
  if (view.data == nullptr || view.size() == 0) return;
  const Subject subject = {role, param.name};
  if (overlaps(view, scratch_)) fail(subject, ": it shares memory with the scratch");
  written_.for_each_meeting(address_range(view), [&](std::size_t slot) {
    if (slot == param.slot) return;
    const Parameter& other = *catalog_.params[slot];
    check_apart(view, other.state.tensors(), subject, other.name);
    const View& weights = records_[slot].weights;
    if (!against_weights || weights.data == nullptr || !overlaps(view, weights)) return;
    if (role != "weights")
      fail(subject, ": it shares memory with the ", Subject{"weights", other.name});
    fail(subject, ": they share memory with those of \"", other.name,
         "\"; register tied weights once, with the sum of their gradients");
  });
}

void MemoryMap::check_gradient_and_output(const Parameter& param, bool against_weights) const {
  const Binding memory = param.places.callers_views();
  check_places(memory, param.state.tensors(), param.name);
  check_free(memory.gradient, "gradient", param, against_weights);
  check_free(memory.output, "output", param, against_weights);
}

void MemoryMap::check_views(const Parameter& param, bool against_weights) const {
  check_free(param.places.callers_views().weights, "weights", param, against_weights);
  check_gradient_and_output(param, against_weights);
  for (const auto& [label, view] : param.state.tensors().tensors())
    check_free(view, label, param, against_weights);
}

void MemoryMap::check(const Parameter& param) {
  Record& record = records_[param.slot];
  if (record.checked_at != revision_) {
    check_views(param, true);
  } else if (record.is_rebound) {
    check_gradient_and_output(param, true);
  }
  record.checked_at = revision_;
  record.is_rebound = false;
}

void MemoryMap::check_all() {
  if (all_checked_) return;
  for (const auto& param : catalog_.params) check(*param);
  all_checked_ = true;
  weights_moved_ = false;
}

void MemoryMap::check_outputs() {
  if (outputs_checked_) return;
  for (const auto& param : catalog_.params) {
    const auto check_against_outputs = [&](const ConstView& view, std::string_view role) {
      outputs_.for_each_meeting(range_of(view), [&](std::size_t slot) {
        const Parameter& other = *catalog_.params[slot];
        if (slot == param->slot || !writes_output(other) ||
            !overlaps(view, other.places.callers_views().output))
          return;
        fail(Subject{role, param->name}, ": it shares memory with the ",
             Subject{"output", other.name}, ", and both are in one step");
      });
    };
    if (writes_output(*param))
      check_against_outputs(param->places.callers_views().output, "output");
    check_against_outputs(param->places.callers_views().gradient, "gradient");
  }
  outputs_checked_ = true;
}

}  // namespace spanstep::internal
