#include "optimizer/registry.h"

#include "base/names.h"
#include "engine/options.h"
#include "exec/cpu.h"
#include "exec/views.h"

namespace spanstep::internal {

void Registry::set_options(const OptimizerOptions& options) {
  check("optimizer", fields_of(bindable(options)));
  const Isa resolved = resolve(options.isa);
  stepper.threads = Threads(options.threads, options.executor);
  catalog.isa = resolved;
  catalog.options = options;
}

std::size_t Registry::add_groups(std::span<const Rule> rules, const Precision& precision) {
  const std::size_t first = catalog.groups.size();
  try {
    for (const Rule& rule : rules) {
      validate(rule);
      check(name_of(rule), fields_of(bindable(precision)));
      catalog.groups.push_back({rule, rule, precision});
    }
  } catch (...) {
    while (catalog.groups.size() > first) catalog.groups.pop_back();
    throw;
  }
  return first;
}

std::size_t Registry::add(std::size_t group, std::string_view name, const Operand& operand,
                          const Folding& folding, const Gradient& gradient,
                          const State* host_state) {
  const View& weights = operand.view();
  Group& owner = catalog.groups[group];
  const bool is_sharded = catalog.execution->is_sharded();
  check_name(name);
  if (catalog.find(name)) fail("a parameter named \"", name, "\" is already registered");
  const bool is_unbound = folding.is_declared() && weights.data == nullptr;
  (is_unbound ? check_shape : check_writable)(weights, {"weights", name}, Float64::taken);
  if (is_sharded && weights.dtype == DType::f64) {
    fail_as(ErrorCode::unsupported, Subject{"weights", name},
            ": they are f64, but a sharded optimizer averages gradients in f32");
  }
  check_fit(owner.rule, weights, name);
  ParamState state(owner.rule, weights, owner.precision);
  if (host_state != nullptr) {
    if (is_sharded)
      fail_as(ErrorCode::unsupported, Subject{"state", name},
              ": a sharded optimizer holds its own");
    check_state(*host_state, owner.rule, weights, owner.precision, name);
    state.borrow(*host_state);
  } else if (!is_sharded) {
    state.reserve(name);
  }

  const std::size_t id = catalog.params.size();
  make_room(owner.members, owner.members.size() + 1);
  stepper.make_room_for(id + 1);
  catalog.params.push_back({std::string(name),
                            group,
                            folding,
                            {weights, gradient.view},
                            std::move(state),
                            {operand.place(), gradient.view}});
  try {
    catalog.ids.emplace(catalog.params.back().name, id);
    bindings.add(operand, gradient.writable);
  } catch (...) {
    catalog.ids.erase(name);
    catalog.params.pop_back();
    throw;
  }
  owner.members.push_back(id);
  stepper.add(owner.rule, weights);
  return id;
}

void Registry::set_rule(std::size_t group, const Rule& rule) {
  NextStates states;
  prepare_rule(group, rule, states);
  adopt_rule(group, catalog.groups[group].spare = rule, states);
}

void Registry::prepare_rule(std::size_t group, const Rule& rule, NextStates& states) {
  if (!catalog.check_rule(group, rule)) return;
  for (const std::size_t id : catalog.groups[group].members) {
    const Parameter& param = catalog.params[id];
    ParamState next = param.state.reshaped(rule, param.binding.weights,
                                           catalog.groups[group].precision, param.name);
    bindings.memory().make_room_for_state(id, next.tensors().tensors().size());
    states.emplace(id, std::move(next));
  }
}

void Registry::adopt_rule(std::size_t group, Rule& rule, NextStates& states) {
  Group& target = catalog.groups[group];
  std::swap(target.rule, rule);
  for (const std::size_t id : target.members) {
    if (const auto next = states.find(id); next != states.end()) {
      catalog.params[id].state.adopt(std::move(next->second));
      bindings.memory().move_state(id);
      catalog.execution->param_changed(id);
    }
    bindings.rebuild(id);
    stepper.change(rule, target.rule, catalog.params[id].binding.weights);
  }
  catalog.execution->group_changed(group);
}

}  // namespace spanstep::internal
