#include "spanstep/optimizer.h"

#include "engine/gradients.h"
#include "exec/views.h"
#include "optimizer/registry.h"

namespace spanstep {

using namespace internal;

Optimizer::Optimizer(const OptimizerOptions& options) : registry_(std::make_unique<Registry>()) {
  set_options(options);
}

Optimizer::Optimizer(std::unique_ptr<Transport> transport, const OptimizerOptions& options)
    : registry_(std::make_unique<Registry>()) {
  if (!transport) fail("the transport is a null pointer");
  registry_->sharding = std::make_unique<Sharding>(*registry_, std::move(transport));
  registry_->sharding->collective().run([&] { set_options(options); });
}

Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

GroupId Optimizer::add_group(const Rule& rule, const Precision& precision) {
  validate(rule);
  check(name_of(rule), fields_of(bindable(precision)));
  registry_->groups.emplace_back(rule, precision);
  return GroupId(group_count() - 1);
}

RecipeGroups Optimizer::add_recipe(const Recipe& recipe, const Precision& precision) {
  const RecipeRules rules = rules_of(recipe);
  const GroupId matrix = add_group(rules.matrix, precision);
  try {
    return {matrix, add_group(rules.partner, precision)};
  } catch (...) {
    registry_->groups.pop_back();
    throw;
  }
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient) {
  return registry_->add(group, name, weights, gradient, nullptr);
}

ParamId Optimizer::add(RecipeGroups groups, std::string_view name, const View& weights,
                       const Gradient& gradient, Role role) {
  const bool is_matrix = role == Role::by_shape && weights.rank > 1;
  return add(is_matrix ? groups.matrix : groups.partner, name, weights, gradient);
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient, const State& state) {
  return registry_->add(group, name, weights, gradient, &state);
}

void Optimizer::set_grad(ParamId param, const Gradient& gradient) {
  const std::size_t index = registry_->index_of(param);
  Parameter& target = registry_->params[index];
  registry_->rebind(index, {target.binding.weights, gradient.view, target.binding.output});
  target.gradient_is_writable = gradient.writable;
}

void Optimizer::set_weights(ParamId param, const View& weights) {
  const std::size_t index = registry_->index_of(param);
  const Parameter& target = registry_->params[index];
  const Subject subject = {"weights", target.name};
  const View& old = target.binding.weights;
  check_writable(weights, subject);
  if (!same_shape(weights, old) || weights.dtype != old.dtype) {
    fail(subject, ": the new view is ", name_of(weights.dtype), shape_text(weights),
         ", but must stay ", name_of(old.dtype), shape_text(old));
  }
  registry_->params[index].binding.weights = weights;
  registry_->rebuild_job(index);
  registry_->weights_moved = true;
}

void Optimizer::set_output(ParamId param, const View& output) {
  const std::size_t index = registry_->index_of(param);
  const Binding& old = registry_->params[index].binding;
  registry_->rebind(index, {old.weights, old.gradient, output});
}

void Optimizer::set_rule(GroupId group, const Rule& rule) {
  registry_->check_rule(group, rule);
  registry_->adopt_rule(group, registry_->groups[registry_->index_of(group)].spare = rule);
}

void Optimizer::set_step_count(ParamId param, std::int64_t steps) {
  check("optimizer", {{"the step count", &steps, between(0, 0x1p62)}});
  registry_->jobs[registry_->index_of(param)].step = steps;
}

void Optimizer::set_options(const OptimizerOptions& options) { registry_->configure(options); }

StepReport Optimizer::step(const StepOptions& options) { return registry_->step({}, options); }

StepReport Optimizer::step_param(ParamId param, const StepOptions& options) {
  return registry_->step(param, options);
}

StepReport Optimizer::check_gradients(double grad_scale) {
  return registry_->check_gradients(grad_scale);
}

void Optimizer::cancel(std::string_view reason) const noexcept {
  if (registry_->sharding) registry_->sharding->collective().cancel(reason);
}

void Optimizer::zero_grad() {
  for (const Parameter& param : registry_->params) {
    if (param.binding.gradient.rank > 0 && !param.gradient_is_writable) {
      fail("zero_grad: the ", Subject{"gradient", param.name}, " was bound as const");
    }
  }
  registry_->check_claims();
  registry_->reserve_scratch();
  zero_gradients(registry_->assemble({}), registry_->jobs);
}

std::size_t Optimizer::scratch_bytes() const {
  return registry_->count_needs().bytes(registry_->team.workers());
}

void Optimizer::set_scratch(std::span<std::byte> memory) {
  if (!memory.empty()) {
    static_cast<void>(registry_->count_needs().carve(memory, registry_->team.workers()));
    registry_->own_scratch = {};
  }
  registry_->host_scratch = memory;
}

const StepReport& Optimizer::last_report() const { return registry_->report; }
const OptimizerOptions& Optimizer::options() const { return registry_->options; }
Isa Optimizer::isa() const { return registry_->isa; }
std::int64_t Optimizer::group_count() const { return std::ssize(registry_->groups); }
std::int64_t Optimizer::param_count() const { return std::ssize(registry_->params); }

Rule Optimizer::rule(GroupId group) const {
  return registry_->groups[registry_->index_of(group)].rule;
}

Precision Optimizer::precision(GroupId group) const {
  return registry_->groups[registry_->index_of(group)].precision;
}

std::optional<ParamId> Optimizer::find(std::string_view name) const {
  const auto entry = registry_->ids.find(name);
  return entry == registry_->ids.end() ? std::nullopt : std::optional(entry->second);
}

std::string_view Optimizer::name(ParamId param) const {
  return registry_->params[registry_->index_of(param)].name;
}

GroupId Optimizer::group(ParamId param) const {
  return registry_->params[registry_->index_of(param)].group;
}

std::int64_t Optimizer::step_count(ParamId param) const {
  return registry_->jobs[registry_->index_of(param)].step;
}

const State& Optimizer::state(ParamId param) const {
  if (registry_->sharding) {
    fail_as(ErrorCode::unsupported, Subject{"state", name(param)},
            ": it is divided among the ranks; a checkpoint has it whole");
  }
  return registry_->params[registry_->index_of(param)].state;
}

std::vector<Shard> Optimizer::shards() const {
  return registry_->sharding ? registry_->sharding->shards() : std::vector<Shard>();
}

std::optional<ParamStats> Optimizer::stats(ParamId param) const {
  return registry_->params[registry_->index_of(param)].stats;
}

}  // namespace spanstep
