// Adding, binding and removing parameters. Views become arrays here.

#include "base/names.h"
#include "optimizer/registry.h"

namespace spanstep {

using namespace internal;

namespace {

using Use = Places::Use;

/// Takes back the parameter that was added last, and its id, which no caller has seen.
void undo_add(Registry& registry) {
  registry.catalog.erase(*registry.catalog.params.back());
  --registry.catalog.next_id;
  registry.stepper.memory.resize();  // Or it would take the next one for this one, moved.
}

/// The one way to register a parameter.
Parameter& add_one(Registry& registry, const NewParam& given) {
  Catalog& catalog = registry.catalog;
  const std::size_t asked = catalog.index_of(given.group);
  check_name(given.name);
  if (catalog.find(given.name) != nullptr)
    fail("a parameter named \"", given.name, "\" is already registered");
  auto param = std::make_unique<Parameter>(given.name, given.weights, given.axes);
  const View& weights = param->weights();

  // State in the host's memory has been made for one rule.
  const std::optional partner = given.partner ? given.partner : catalog.groups[asked].partner;
  const bool passes_on = partner && !param->places.folding().is_matrix() && given.state == nullptr;
  param->group = passes_on ? catalog.index_of(*partner) : asked;
  if (passes_on) param->passed_on_by = asked;

  const Group& group = catalog.group_of(*param);
  check_fit(group.rule, weights, given.name);
  param->state = ParamState(group.rule, weights, group.precision);
  catalog.execution->admit(*param, given.state);
  if (given.state != nullptr)
    check_state(*given.state, group.rule, weights, group.precision, given.name);
  param->places.bind(Use::gradient, given.gradient, param->state.tensors());

  Parameter& added = catalog.insert(std::move(param));
  try {
    registry.stepper.catch_up();
    registry.stepper.memory.check_new(added);
  } catch (...) {
    undo_add(registry);
    throw;
  }
  return added;
}

ParamId add_view(Registry& registry, NewParam given, const View& weights,
                 const Gradient& gradient) {
  check_shape(weights, {"weights", given.name}, Float64::taken);
  given.weights = array_of(weights, true, {"weights", given.name});
  given.axes = axes_of(weights);
  given.gradient = array_of(gradient.view, gradient.writable, {"gradient", given.name});
  Parameter& added = add_one(registry, given);
  added.is_view = true;
  return added.id;
}

}  // namespace

std::vector<ParamId> Optimizer::add_all(std::span<const NewParam> params) {
  std::vector<ParamId> ids;
  ids.reserve(params.size());
  try {
    for (const NewParam& param : params) ids.push_back(add_one(*registry_, param).id);
  } catch (...) {
    for (; !ids.empty(); ids.pop_back()) undo_add(*registry_);
    throw;
  }
  return ids;
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient) {
  return add_view(*registry_, {group, name}, weights, gradient);
}

ParamId Optimizer::add(RecipeGroups groups, std::string_view name, const View& weights,
                       const Gradient& gradient, Role role) {
  const GroupId group = role == Role::partner ? groups.partner : groups.matrix;
  return add_view(*registry_, {.group = group, .name = name, .partner = groups.partner}, weights,
                  gradient);
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient, const State& state) {
  return add_view(*registry_, {.group = group, .name = name, .state = &state}, weights, gradient);
}

ParamId Optimizer::add_array(GroupId group, std::string_view name, const Array& weights,
                             const Axes& axes) {
  return add_one(*registry_, {group, name, weights, axes}).id;
}

void Optimizer::remove(ParamId param) {
  Parameter& own = registry_->catalog.param(param);
  own.state.require_whole({"weights", own.name}, "cannot remove a parameter; unbind its gradient");
  StepReport& report = registry_->stepper.last_report;
  if (report.bad_param == param) report.bad_param_name = {};
  registry_->catalog.erase(own);
}

void Optimizer::reset(ParamId param) {
  Parameter& own = registry_->catalog.param(param);
  own.state.reset();
  own.stats.reset();
  registry_->catalog.damaged_count -= int{std::exchange(own.is_damaged, false)};
}

void Optimizer::set_grad(ParamId param, const Gradient& gradient) {
  Catalog& catalog = registry_->catalog;
  catalog.bind(catalog.param(param), Use::gradient, gradient.view, gradient.writable);
}

void Optimizer::set_weights(ParamId param, const View& weights) {
  registry_->catalog.bind(registry_->catalog.param(param), Use::weights, weights, true);
}

void Optimizer::set_output(ParamId param, const View& output) {
  registry_->catalog.bind(registry_->catalog.param(param), Use::output, output, true);
}

void Optimizer::set_grad_array(ParamId param, const Array& gradient) {
  registry_->catalog.bind(registry_->catalog.param(param), Use::gradient, gradient);
}

void Optimizer::set_weights_array(ParamId param, const Array& weights) {
  registry_->catalog.bind(registry_->catalog.param(param), Use::weights, weights);
}

void Optimizer::set_output_array(ParamId param, const Array& output) {
  registry_->catalog.bind(registry_->catalog.param(param), Use::output, output);
}

void Optimizer::set_grad_rows(ParamId param, std::span<const std::int64_t> rows,
                              const Gradient& values) {
  Catalog& catalog = registry_->catalog;
  Parameter& own = catalog.param(param);
  own.state.require_whole({"gradient", own.name}, "takes no sparse rows");
  own.places.bind_rows(rows, values, catalog.group_of(own).rule, own.state.tensors());
  catalog.note_change(own.slot);
}

void Optimizer::lend_grad(ParamId param, const Array& gradient) {
  set_grad_array(param, gradient);
  registry_->catalog.param(param).places.is_gradient_lent = true;
}

void Optimizer::recall_grads() {
  if (std::exchange(registry_->stepper.has_recalled, true)) return;
  for (const auto& param : registry_->catalog.params) {
    if (param->places.is_gradient_lent) registry_->catalog.bind(*param, Use::gradient, {});
  }
}

void Optimizer::follow(ParamId param, std::function<Location()> locate) {
  registry_->catalog.param(param).places.locate = std::move(locate);
}

void Optimizer::set_step_count(ParamId param, std::int64_t steps) {
  check("optimizer", {{"the step count", &steps, between(0, 0x1p62)}});
  registry_->catalog.param(param).state.set_steps(steps);
}

std::int64_t Optimizer::param_count() const { return std::ssize(registry_->catalog.params); }

std::vector<ParamId> Optimizer::params() const {
  std::vector<ParamId> ids;
  for (const auto& param : registry_->catalog.params) ids.push_back(param->id);
  std::ranges::sort(ids);
  return ids;
}

std::optional<ParamId> Optimizer::find(std::string_view name) const {
  const Parameter* param = registry_->catalog.find(name);
  return param == nullptr ? std::nullopt : std::optional(param->id);
}

std::string_view Optimizer::name(ParamId param) const {
  return registry_->catalog.param(param).name;
}

GroupId Optimizer::group(ParamId param) const {
  return GroupId(registry_->catalog.param(param).group);
}

std::int64_t Optimizer::step_count(ParamId param) const {
  return registry_->catalog.param(param).state.steps();
}

const State& Optimizer::state(ParamId param) const {
  Parameter& own = registry_->catalog.param(param);
  own.state.require_whole({"state", own.name},
                          "has it divided among the ranks; a checkpoint has it whole");
  own.state.expose();
  return own.state.tensors();
}

std::optional<ParamStats> Optimizer::stats(ParamId param) const {
  return registry_->catalog.param(param).stats;
}

}  // namespace spanstep
