#include "optimizer/memory_map.h"

#include <algorithm>

#include "base/memory.h"

namespace spanstep::internal {

void MemoryMap::add() {
  const std::size_t id = records_.size();
  const Parameter& param = catalog_.params[id];
  check_views(id, !weights_moved_);

  RangeIndex fresh;
  const RangeIndex::Handle weights = fresh.add(address_range(param.places.weights), id, false);
  std::vector<RangeIndex::Handle> state;
  while (state.size() < param.state.tensors().tensors().size())
    state.push_back(fresh.add({}, id, true));
  make_room(records_, id + 1);
  make_room(sorted_, 2 * (id + 1));
  index_.take_all(fresh);
  records_.push_back({weights, std::move(state)});
  move_state(id);
}

void MemoryMap::make_room_for_state(std::size_t param, std::size_t tensors) {
  std::vector<RangeIndex::Handle>& state = records_[param].state;
  state.reserve(tensors);
  while (state.size() < tensors) state.push_back(index_.add({}, param, true));
}

void MemoryMap::move_state(std::size_t param) {
  const std::span<const StateTensor> tensors = catalog_.params[param].state.tensors().tensors();
  for (std::size_t i = 0; i < records_[param].state.size(); ++i) {
    const bool has_memory = i < tensors.size() && tensors[i].view.data != nullptr;
    index_.move(records_[param].state[i],
                has_memory ? address_range(tensors[i].view) : AddressRange());
  }
  ++revision_;
  rebind(param);
}

void MemoryMap::move_weights(std::size_t param) {
  index_.move(records_[param].weights, address_range(catalog_.params[param].places.weights));
  ++revision_;
  weights_moved_ = true;
  all_checked_ = false;
}

void MemoryMap::rebind(std::size_t param) {
  records_[param].checked_at = 0;
  all_checked_ = outputs_checked_ = false;
}

void MemoryMap::set_scratch(std::span<std::byte> scratch) {
  scratch_ = {scratch.data(), DType::bf16, 1, {std::ssize(scratch) / 2}, {1}};
  ++revision_;
  all_checked_ = false;
}

void MemoryMap::check_free(const ConstView& view, std::string_view role, std::size_t param,
                           bool against_weights) const {
  if (view.data == nullptr || view.size() == 0) return;
  const Subject subject = {role, catalog_.params[param].name};
  if (overlaps(view, scratch_)) fail(subject, ": it shares memory with the scratch");
  index_.for_each_meeting(address_range(view), [&](const RangeIndex::Entry& entry) {
    if (entry.param == param) return;
    const Parameter& other = catalog_.params[entry.param];
    if (entry.is_state) return check_apart(view, other.state.tensors(), subject, other.name);
    if (!against_weights || !overlaps(view, other.places.weights)) return;
    if (role != "weights")
      fail(subject, ": it shares memory with the ", Subject{"weights", other.name});
    fail(subject, ": they share memory with those of \"", other.name,
         "\"; register tied weights once, with the sum of their gradients");
  });
}

void MemoryMap::check_views(std::size_t param, bool against_weights) const {
  const Parameter& info = catalog_.params[param];
  check_binding(info.binding, info.state.tensors(), info.name);
  if (info.has_copy()) check_places(info.places, info.state.tensors(), info.name);
  check_free(info.places.weights, "weights", param, against_weights);
  check_free(info.places.gradient, "gradient", param, against_weights);
  check_free(info.places.output, "output", param, against_weights);
  for (const auto& [label, view] : info.state.tensors().tensors())
    check_free(view, label, param, against_weights);
}

void MemoryMap::check(std::size_t param) {
  if (records_[param].checked_at == revision_) return;
  check_views(param, true);
  records_[param].checked_at = revision_;
}

void MemoryMap::check_all() {
  if (all_checked_) return;
  for (std::size_t param = 0; param < records_.size(); ++param) check(param);
  all_checked_ = true;
  weights_moved_ = false;
}

void MemoryMap::check_outputs(bool even_without_gradient) {
  if (outputs_checked_) return;
  using Entries = std::span<const RangeIndex::Entry>;
  const auto view_of = [&](std::size_t param, bool is_output) -> ConstView {
    const Binding& binding = catalog_.params[param].places;
    if (!is_output) return binding.gradient;
    return binding.gradient.rank > 0 || even_without_gradient ? binding.output : View();
  };
  const auto collect = [&](bool is_output) {
    const auto first = std::ssize(sorted_);
    for (std::size_t param = 0; param < records_.size(); ++param) {
      const ConstView view = view_of(param, is_output);
      if (view.size() > 0) sorted_.push_back({0, address_range(view), param});
    }
    std::sort(sorted_.begin() + first, sorted_.end());
    return Entries(sorted_).subspan(first);
  };
  // Of two ranges that meet, one starts within the other.
  const auto scan = [&](Entries outer, bool outer_is_output, Entries inner, bool inner_is_output) {
    for (const RangeIndex::Entry& a : outer) {
      auto b = std::lower_bound(inner.begin(), inner.end(), a);
      for (; b != inner.end() && b->range.begin < a.range.end; ++b) {
        if (a.param == b->param ||
            !overlaps(view_of(a.param, outer_is_output), view_of(b->param, inner_is_output)))
          continue;
        fail(Subject{outer_is_output ? "output" : "gradient", catalog_.params[a.param].name},
             ": it shares memory with the ",
             Subject{inner_is_output ? "output" : "gradient", catalog_.params[b->param].name},
             ", and both are in one step");
      }
    }
  };
  sorted_.clear();
  if (const Entries outputs = collect(true); !outputs.empty()) {
    const Entries gradients = collect(false);
    scan(outputs, true, outputs, true);
    scan(outputs, true, gradients, false);
    scan(gradients, false, outputs, true);
  }
  outputs_checked_ = true;
}

}  // namespace spanstep::internal
