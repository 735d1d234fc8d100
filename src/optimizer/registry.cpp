#include "optimizer/registry.h"

#include "base/names.h"
#include "engine/options.h"
#include "engine/rule_json.h"
#include "exec/cpu.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

template <class Id>
std::size_t index_within(Id id, std::size_t count, std::string_view kind) {
  if (static_cast<std::uint64_t>(id) >= count) {
    fail(kind, " id is ", static_cast<std::int64_t>(id), ", but this optimizer has ", count, ' ',
         kind, 's');
  }
  return static_cast<std::size_t>(id);
}

/// Such as "; buffer_capacity was 10".
std::string differences(const Rule& before, const Rule& after) {
  std::string result;
  for (const auto& change : changes({}, rule_json(before, {}), rule_json(after, {})))
    result += text("; ", change.option, " was ", change.before);
  return result;
}

}  // namespace

std::size_t Registry::index_of(GroupId group) const {
  return index_within(group, groups_.size(), "group");
}

std::size_t Registry::index_of(ParamId param) const {
  return index_within(param, params_.size(), "parameter");
}

ParamInfo Registry::param(std::size_t id) const {
  const Parameter& entry = params_[id];
  return {entry.name,      entry.group,   entry.binding, entry.state,
          bound_[id].step, entry.folding, entry.is_blank};
}

std::optional<std::size_t> Registry::find(std::string_view name) const {
  const auto entry = ids_.find(name);
  return entry == ids_.end() ? std::nullopt : std::optional(entry->second);
}

void Registry::shard_over(std::unique_ptr<Transport> transport) {
  if (!transport) fail("the transport is a null pointer");
  sharding_ = std::make_unique<Sharding>(*this, std::move(transport));
}

void Registry::set_options(const OptimizerOptions& options) {
  check("optimizer", fields_of(bindable(options)));
  const Isa resolved = resolve(options.isa);
  threads_ = Threads(options.threads, options.executor);
  isa_ = resolved;
  options_ = options;
}

std::size_t Registry::add_groups(std::span<const Rule> rules, const Precision& precision) {
  const std::size_t first = groups_.size();
  try {
    for (const Rule& rule : rules) {
      validate(rule);
      check(name_of(rule), fields_of(bindable(precision)));
      groups_.push_back({rule, rule, precision});
    }
  } catch (...) {
    while (groups_.size() > first) groups_.pop_back();
    throw;
  }
  return first;
}

std::size_t Registry::add(std::size_t group, std::string_view name, const View& weights,
                          const Folding& folding, const Gradient& gradient,
                          const State* host_state) {
  Group& owner = groups_[group];
  check_name(name);
  if (ids_.contains(name)) fail("a parameter named \"", name, "\" is already registered");
  const bool is_unbound = folding.is_declared() && weights.data == nullptr;
  (is_unbound ? check_shape : check_writable)(weights, {"weights", name}, Float64::taken);
  if (sharding_ && weights.dtype == DType::f64) {
    fail_as(ErrorCode::unsupported, Subject{"weights", name},
            ": they are f64, but a sharded optimizer averages gradients in f32");
  }
  check_fit(owner.rule, weights, name);
  Parameter entry = {std::string(name), group,   {weights, gradient.view},
                     gradient.writable, folding, State(owner.rule, weights, owner.precision)};
  entry.is_blank = host_state == nullptr;
  if (host_state != nullptr) {
    if (sharding_)
      fail_as(ErrorCode::unsupported, Subject{"state", name},
              ": a sharded optimizer holds its own");
    check_state(*host_state, owner.rule, weights, owner.precision, name);
    entry.state = *host_state;
  } else if (!sharding_) {
    entry.memory = Buffer(entry.state.bytes(), {"state", name}, Buffer::Fill::none);
    entry.state.place(entry.memory.span());
  }

  const std::size_t id = params_.size();
  make_room(bound_, id + 1);
  make_room(sums_, id + 1);
  make_room(owner.members, owner.members.size() + 1);
  params_.push_back(std::move(entry));
  bound_.emplace_back();
  try {
    ids_.emplace(params_.back().name, id);
    memory_map_.add();
  } catch (...) {
    ids_.erase(name);
    bound_.pop_back();
    params_.pop_back();
    throw;
  }
  owner.members.push_back(id);
  blank_count_ += host_state == nullptr ? 1 : 0;
  all_plain_ &= !is_unbound;
  sums_.emplace_back();
  bound_[id].id = id;
  bound_[id].identity = hash_name(name);
  rebuild(id);
  if (sharding_) needs_.reset();
  if (needs_) needs_->add(owner.rule, weights);
  return id;
}

std::size_t Registry::add_array(std::size_t group, std::string_view name, const Array& weights,
                                const Axes& axes) {
  const Subject subject = {"weights", name};
  if (!weights.writable) fail(subject, ": they are const");
  const Folding folding(weights, axes, subject);
  const View view = folding.fold(weights, subject);
  const Extents extent = extent_of(view);
  if (extent[1] == 1 || extent[2] == 1) group = groups_[group].partner.value_or(group);
  return add(group, name, view, folding, {}, nullptr);
}

void Registry::check_rule(std::size_t group, const Rule& rule) const {
  const Group& target = groups_[group];
  if (!same_kind(rule, target.rule)) {
    fail("group ", group, " is ", name_of(target.rule), " and cannot become ", name_of(rule));
  }
  validate(rule);
  for (const std::size_t id : target.members) {
    const Parameter& entry = params_[id];
    check_fit(rule, entry.binding.weights, entry.name);
    if (const State next(rule, entry.binding.weights, target.precision);
        !same_tensors(entry.state, next)) {
      fail(name_of(rule), ": the new options would change the ", Subject{"state", entry.name},
           " from ", tensors_text(entry.state), " to ", tensors_text(next),
           "; options that shape the state are fixed once a group has parameters",
           differences(target.rule, rule));
    }
    if (sharding_) sharding_->check_rule(id, rule);
  }
}

void Registry::set_rule(std::size_t group, const Rule& rule) {
  check_rule(group, rule);
  adopt_rule(group, groups_[group].spare = rule);
}

void Registry::adopt_rule(std::size_t group, Rule& rule) {
  Group& target = groups_[group];
  std::swap(target.rule, rule);
  const RuleDefinition& definition = definition_of(rule);
  for (const std::size_t id : target.members) {
    rebuild(id);
    const Sides sides = sides_of(params_[id].binding.weights);
    if (volume(sides.own) > 0 &&
        definition.scratch(rule, sides) != definition.scratch(target.rule, sides)) {
      needs_.reset();
    }
  }
  if (sharding_) sharding_->agreement().group_changed(group);
}

void Registry::set_lr(std::size_t group, double lr) {
  Rule& rule = groups_[group].rule;
  check(name_of(rule), {{"lr", &lr}});
  std::visit([&](auto& options) { options.lr = lr; }, rule);
  if (sharding_) sharding_->agreement().group_changed(group);
}

void Registry::set_step_count(std::size_t param, std::int64_t steps) {
  if (steps > 0) wake(param);
  bound_[param].step = steps;
  if (sharding_) sharding_->agreement().param_changed(param);
}

void Registry::wake(std::size_t param) {
  if (!std::exchange(params_[param].is_blank, false)) return;
  --blank_count_;
  params_[param].memory.zero();
  if (!sharding_) return;
  sharding_->zero_state(param);
  sharding_->agreement().param_changed(param);
}

void Registry::rebuild(std::size_t param) {
  const Parameter& entry = params_[param];
  const Group& owner = groups_[entry.group];
  BoundParam fresh(owner.rule, owner.precision, entry.binding, entry.state);
  fresh.continue_from(bound_[param]);
  bound_[param] = fresh;
}

}  // namespace spanstep::internal
