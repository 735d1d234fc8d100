#include "spanstep/optimizer.h"
#include "optimizer/registry.h"

namespace spanstep {

using namespace internal;

Optimizer::Optimizer(const OptimizerOptions& options) : registry_(std::make_unique<Registry>()) {
  set_options(options);
}

Optimizer::Optimizer(std::unique_ptr<Transport> transport, const OptimizerOptions& options)
    : registry_(std::make_unique<Registry>()) {
  registry_->shard_over(std::move(transport));
  registry_->sharding()->collective().run([&] { set_options(options); });
}

Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

GroupId Optimizer::add_group(const Rule& rule, const Precision& precision) {
  return GroupId(registry_->add_groups({&rule, 1}, precision));
}

RecipeGroups Optimizer::add_recipe(const Recipe& recipe, const Precision& precision) {
  const RecipeRules rules = rules_of(recipe);
  const std::size_t first =
      registry_->add_groups(std::array{rules.matrix, rules.partner}, precision);
  return {GroupId(first), GroupId(first + 1)};
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient) {
  return ParamId(registry_->add(registry_->index_of(group), name, weights, gradient, nullptr));
}

ParamId Optimizer::add(RecipeGroups groups, std::string_view name, const View& weights,
                       const Gradient& gradient, Role role) {
  const bool is_matrix = role == Role::by_shape && weights.rank > 1;
  return add(is_matrix ? groups.matrix : groups.partner, name, weights, gradient);
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient, const State& state) {
  return ParamId(registry_->add(registry_->index_of(group), name, weights, gradient, &state));
}

void Optimizer::set_grad(ParamId param, const Gradient& gradient) {
  registry_->set_grad(registry_->index_of(param), gradient);
}

void Optimizer::set_weights(ParamId param, const View& weights) {
  registry_->set_weights(registry_->index_of(param), weights);
}

void Optimizer::set_output(ParamId param, const View& output) {
  registry_->set_output(registry_->index_of(param), output);
}

void Optimizer::follow(ParamId param, std::function<Location()> locate) {
  registry_->follow(registry_->index_of(param), std::move(locate));
}

void Optimizer::set_lr(GroupId group, double lr) {
  registry_->set_lr(registry_->index_of(group), lr);
}

void Optimizer::set_threads(int threads) {
  OptimizerOptions next = options();
  next.threads = threads;
  set_options(next);
}

void Optimizer::set_rule(GroupId group, const Rule& rule) {
  registry_->set_rule(registry_->index_of(group), rule);
}

void Optimizer::set_step_count(ParamId param, std::int64_t steps) {
  check("optimizer", {{"the step count", &steps, between(0, 0x1p62)}});
  registry_->set_step_count(registry_->index_of(param), steps);
}

void Optimizer::set_options(const OptimizerOptions& options) { registry_->set_options(options); }

StepReport Optimizer::step(const StepOptions& options) { return registry_->step({}, options); }

StepReport Optimizer::step_param(ParamId param, const StepOptions& options) {
  return registry_->step(param, options);
}

StepReport Optimizer::check_gradients(double grad_scale) {
  return registry_->check_gradients(grad_scale);
}

void Optimizer::cancel(std::string_view reason) const noexcept {
  if (Sharding* sharding = registry_->sharding()) sharding->collective().cancel(reason);
}

void Optimizer::zero_grad() { registry_->zero_grad(); }

void Optimizer::save(const std::filesystem::path& path) const { registry_->save(path); }
void Optimizer::save(std::span<std::byte> memory) const { registry_->save(memory); }
std::size_t Optimizer::checkpoint_bytes() const { return registry_->checkpoint_bytes(); }

LoadReport Optimizer::load(const std::filesystem::path& path, const LoadOptions& options) {
  return registry_->load(path, options);
}

LoadReport Optimizer::load(std::span<const std::byte> memory, const LoadOptions& options) {
  return registry_->load(memory, options);
}

std::size_t Optimizer::scratch_bytes() const { return registry_->scratch_bytes(); }
void Optimizer::set_scratch(std::span<std::byte> memory) { registry_->set_scratch(memory); }

const StepReport& Optimizer::last_report() const { return registry_->last_report(); }
const OptimizerOptions& Optimizer::options() const { return registry_->options(); }
Isa Optimizer::isa() const { return registry_->isa(); }
std::int64_t Optimizer::group_count() const { return std::int64_t(registry_->group_count()); }
std::int64_t Optimizer::param_count() const { return std::int64_t(registry_->param_count()); }

Rule Optimizer::rule(GroupId group) const {
  return registry_->group(registry_->index_of(group)).rule;
}

Precision Optimizer::precision(GroupId group) const {
  return registry_->group(registry_->index_of(group)).precision;
}

std::optional<ParamId> Optimizer::find(std::string_view name) const {
  const std::optional<std::size_t> id = registry_->find(name);
  return id ? std::optional(ParamId(*id)) : std::nullopt;
}

std::string_view Optimizer::name(ParamId param) const {
  return registry_->param(registry_->index_of(param)).name;
}

GroupId Optimizer::group(ParamId param) const {
  return GroupId(registry_->param(registry_->index_of(param)).group);
}

std::int64_t Optimizer::step_count(ParamId param) const {
  return registry_->param(registry_->index_of(param)).step;
}

const State& Optimizer::state(ParamId param) const {
  if (registry_->sharding() != nullptr) {
    fail_as(ErrorCode::unsupported, Subject{"state", name(param)},
            ": it is divided among the ranks; a checkpoint has it whole");
  }
  return registry_->state_part(registry_->index_of(param), 0)->state;
}

std::vector<Shard> Optimizer::shards() const {
  return registry_->sharding() != nullptr ? registry_->sharding()->shards() : std::vector<Shard>();
}

std::optional<ParamStats> Optimizer::stats(ParamId param) const {
  return registry_->stats(registry_->index_of(param));
}

}  // namespace spanstep
