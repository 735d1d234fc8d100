#include "engine/catalog.h"

#include "engine/rule_json.h"

namespace spanstep::internal {

void Execution::admit(Parameter& param, const State* host_state) {
  host_state != nullptr ? param.state.borrow(*host_state) : param.state.reserve(param.name);
}

Array Parameter::as_array(const ConstView& view, bool is_writable, std::string_view role) const {
  const Array array = array_of(view, is_writable, {role, name});
  return is_view ? array : places.folding().unflattened(array);
}

std::size_t Catalog::index_of(GroupId group) const {
  const auto index = static_cast<std::int64_t>(group);
  if (index < 0 || index >= std::ssize(groups))
    fail("group id is ", index, ", but this optimizer has ", groups.size(), " groups");
  return static_cast<std::size_t>(index);
}

Parameter& Catalog::param(ParamId id) const {
  if (const auto entry = by_id_.find(id); entry != by_id_.end()) return *entry->second;
  const auto number = static_cast<std::int64_t>(id);
  if (number >= 0 && number < next_id) fail("parameter id ", number, " has been removed");
  fail("parameter id is ", number, ", but this optimizer has ", params.size(), " parameters");
}

Parameter* Catalog::find(std::string_view name) const {
  const auto entry = by_name_.find(name);
  return entry == by_name_.end() ? nullptr : entry->second;
}

Parameter& Catalog::insert(std::unique_ptr<Parameter> param) {
  Parameter& own = *param;
  own.id = ParamId(next_id);
  own.slot = params.size();
  if (own.slot == change_of_slot_.size()) change_of_slot_.push_back(Change::none);
  make_room(changed_slots_, change_of_slot_.size());
  params.push_back(std::move(param));
  try {
    by_id_.emplace(own.id, &own);
    by_name_.emplace(own.name, &own);
    groups[own.group].members.emplace(own.id, &own);
  } catch (...) {
    erase(own);
    throw;
  }
  ++next_id;
  note_change(own.slot);
  return own;
}

void Catalog::erase(Parameter& param) noexcept {
  by_id_.erase(param.id);
  by_name_.erase(param.name);
  groups[param.group].members.erase(param.id);
  damaged_count -= int{param.is_damaged};
  const std::size_t slot = params.back()->slot = param.slot;
  std::swap(params[slot], params.back());
  params.pop_back();
  note_change(slot);
}

void Catalog::bind(Parameter& param, Places::Use use, const Array& array) {
  note_change(param.slot, param.places.bind(use, array, param.state.tensors()));
}

void Catalog::bind(Parameter& param, Places::Use use, const ConstView& view, bool is_writable) {
  const char* const role = Places::kRoles.at(std::size_t(use));
  if (use == Places::Use::weights) check_shape(view, {role, param.name}, Float64::taken);
  bind(param, use, param.as_array(view, is_writable, role));
}

void Catalog::note_change(std::size_t slot, Change change) noexcept {
  if (change_of_slot_[slot] == Change::none && change != Change::none)
    changed_slots_.push_back(slot);
  change_of_slot_[slot] = std::max(change_of_slot_[slot], change);
}

void Catalog::take_changes(const std::function<void(Parameter&, Change)>& learn) {
  for (; !changed_slots_.empty(); changed_slots_.pop_back()) {
    const std::size_t slot = changed_slots_.back();
    if (slot < params.size()) learn(*params[slot], change_of_slot_[slot]);
    change_of_slot_[slot] = Change::none;
  }
}

bool Catalog::check_rule(const Parameter& param, const Rule& rule) const {
  const Group& group = group_of(param);
  check_fit(rule, param.weights(), param.name);
  if (param.places.step_views().is_sparse) SparseRows::check_rule(rule, param.name);
  execution->check_rule(param, rule);
  const State& now = param.state.tensors();
  const State next(rule, param.weights(), group.precision);
  for (const auto& [label, view] : next.tensors()) {
    const View* kept = find_tensor(now, label);
    if (kept == nullptr || (kept->dtype == view.dtype && same_shape(*kept, view))) continue;
    std::string before;
    for (const auto& change : changes({}, rule_json(group.rule, {}), rule_json(rule, {})))
      before += text("; ", change.option, " was ", change.before);
    fail(name_of(rule), ": the new options would change the ", Subject{"state", param.name},
         " from ", tensors_text(now), " to ", tensors_text(next),
         "; a tensor's shape and type are fixed once a group has parameters", before);
  }
  return !same_tensors(now, next);
}

void Catalog::check_kind(std::size_t group, const Rule& rule) const {
  const Rule& now = groups[group].rule;
  if (!same_kind(rule, now))
    fail("group ", group, " is ", name_of(now), " and cannot become ", name_of(rule));
  validate(rule);
}

void Catalog::check_undamaged() const {
  if (damaged_count == 0) return;
  fail_as(ErrorCode::io,
          "a file failed while it was being loaded, and the state is incomplete; load again");
}

}  // namespace spanstep::internal
