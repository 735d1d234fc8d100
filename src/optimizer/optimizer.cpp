// Options and groups, and the calls that the stepper answers.
#include "spanstep/optimizer.h"

#include "engine/options.h"
#include "exec/cpu.h"
#include "optimizer/registry.h"
#include "shard/sharding.h"

namespace spanstep {

using namespace internal;

void RuleChange::prepare(Parameter& param, const Rule& rule) {
  if (!catalog_.check_rule(param, rule)) return;
  const Precision& precision = catalog_.group_of(param).precision;
  reshaped_.emplace(param.id, param.state.reshaped(rule, param.weights(), precision, param.name));
}

void RuleChange::apply(std::size_t group, Rule& rule) noexcept {
  std::swap(catalog_.groups[group].rule, rule);
  for (const auto& [id, param] : catalog_.groups[group].members) {
    if (const auto next = reshaped_.find(id); next != reshaped_.end())
      param->state.adopt(std::move(next->second));
    catalog_.note_change(param->slot);
  }
}

Optimizer::Optimizer(const OptimizerOptions& options) : registry_(std::make_unique<Registry>()) {
  set_options(options);
}

Optimizer::Optimizer(std::unique_ptr<Transport> transport, const OptimizerOptions& options)
    : registry_(std::make_unique<Registry>()) {
  if (!transport) fail("the transport is a null pointer");
  Catalog& catalog = registry_->catalog;
  catalog.execution = std::make_unique<Sharding>(catalog, std::move(transport));
  catalog.execution->run([&] { set_options(options); });
}

Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::set_options(const OptimizerOptions& options) {
  check("optimizer", fields_of(bindable(options)));
  const Isa resolved = resolve(options.isa);
  registry_->stepper.threads = Threads(options.threads, options.executor);
  registry_->catalog.isa = resolved;
  registry_->catalog.options = options;
}

void Optimizer::set_threads(int threads) {
  OptimizerOptions next = options();
  next.threads = threads;
  set_options(next);
}

GroupId Optimizer::add_group(const Rule& rule, const Precision& precision) {
  validate(rule);
  check_precision(rule, precision);
  registry_->catalog.groups.push_back({rule, rule, precision});
  return GroupId(group_count() - 1);
}

RecipeGroups Optimizer::add_groups(const Rule& rule, const Rule& partner,
                                   const Precision& precision) {
  const GroupId matrix = add_group(rule, precision);
  Group& first = registry_->catalog.groups.back();
  try {
    return {matrix, first.partner.emplace(add_group(partner, precision))};
  } catch (...) {
    registry_->catalog.groups.pop_back();
    throw;
  }
}

RecipeGroups Optimizer::add_recipe(const Recipe& recipe, const Precision& precision) {
  const RecipeRules rules = rules_of(recipe);
  return add_groups(rules.matrix, rules.partner, precision);
}

void Optimizer::set_lr(GroupId group, double lr) {
  Rule& rule = registry_->catalog.groups[registry_->catalog.index_of(group)].rule;
  check(name_of(rule), {{"lr", &lr}});
  std::visit([&](auto& options) { options.lr = lr; }, rule);
}

void Optimizer::set_rule(GroupId group, const Rule& rule) {
  Catalog& catalog = registry_->catalog;
  const std::size_t index = catalog.index_of(group);
  catalog.check_kind(index, rule);
  RuleChange change(catalog);
  for (const auto& [id, param] : catalog.groups[index].members) change.prepare(*param, rule);
  change.apply(index, catalog.groups[index].spare = rule);
}

StepReport Optimizer::step(const StepOptions& options) {
  return registry_->stepper.step({}, options);
}

StepReport Optimizer::step_param(ParamId param, const StepOptions& options) {
  return registry_->stepper.step(param, options);
}

StepReport Optimizer::check_gradients(double grad_scale) {
  return registry_->stepper.check_gradients(grad_scale);
}

void Optimizer::cancel(std::string_view reason) const noexcept {
  registry_->catalog.execution->cancel(reason);
}

void Optimizer::zero_grad() { registry_->stepper.zero_grad(); }
std::size_t Optimizer::scratch_bytes() const { return registry_->stepper.scratch_bytes(); }
void Optimizer::set_scratch(std::span<std::byte> memory) { registry_->stepper.set_scratch(memory); }
const StepReport& Optimizer::last_report() const { return registry_->stepper.last_report; }
const OptimizerOptions& Optimizer::options() const { return registry_->catalog.options; }
Isa Optimizer::isa() const { return registry_->catalog.isa; }
std::int64_t Optimizer::group_count() const { return std::ssize(registry_->catalog.groups); }
std::vector<Shard> Optimizer::shards() const { return registry_->catalog.execution->shards(); }

Rule Optimizer::rule(GroupId group) const {
  return registry_->catalog.groups[registry_->catalog.index_of(group)].rule;
}

Precision Optimizer::precision(GroupId group) const {
  return registry_->catalog.groups[registry_->catalog.index_of(group)].precision;
}

}  // namespace spanstep
