#include "spanstep/optimizer.h"
#include "optimizer/registry.h"

namespace spanstep {

using namespace internal;

namespace {

bool is_none(const Array& array) { return array.rank == 0 && array.data == nullptr; }

/// For an array that the library writes.
View fold_writable(const Registry& registry, std::size_t param, const Array& array,
                   std::string_view role) {
  if (!array.writable) fail(Subject{role, registry.param(param).name}, ": the array is const");
  return registry.fold(param, array, role);
}

}  // namespace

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
  registry_->pair(first, first + 1);
  return {GroupId(first), GroupId(first + 1)};
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient) {
  return ParamId(registry_->add(registry_->index_of(group), name, weights, Folding(weights),
                                gradient, nullptr));
}

ParamId Optimizer::add(RecipeGroups groups, std::string_view name, const View& weights,
                       const Gradient& gradient, Role role) {
  const bool is_matrix = role == Role::by_shape && weights.rank > 1;
  return add(is_matrix ? groups.matrix : groups.partner, name, weights, gradient);
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient, const State& state) {
  return ParamId(registry_->add(registry_->index_of(group), name, weights, Folding(weights),
                                gradient, &state));
}

ParamId Optimizer::add_array(GroupId group, std::string_view name, const Array& weights,
                             const Axes& axes) {
  return ParamId(registry_->add_array(registry_->index_of(group), name, weights, axes));
}

void Optimizer::set_grad(ParamId param, const Gradient& gradient) {
  const std::size_t id = registry_->index_of(param);
  registry_->set_grad(id, registry_->fold(id, gradient.view, "gradient"), gradient.writable);
}

void Optimizer::set_weights(ParamId param, const View& weights) {
  const std::size_t id = registry_->index_of(param);
  registry_->set_weights(id, registry_->fold(id, weights, "weights"));
}

void Optimizer::set_output(ParamId param, const View& output) {
  const std::size_t id = registry_->index_of(param);
  registry_->set_output(id, registry_->fold(id, output, "output"));
}

void Optimizer::set_grad_array(ParamId param, const Array& gradient) {
  const std::size_t id = registry_->index_of(param);
  registry_->set_grad(id, is_none(gradient) ? View() : registry_->fold(id, gradient, "gradient"),
                      gradient.writable);
}

void Optimizer::set_weights_array(ParamId param, const Array& weights) {
  const std::size_t id = registry_->index_of(param);
  if (weights.data == nullptr) return registry_->unbind_weights(id);
  registry_->set_weights(id, fold_writable(*registry_, id, weights, "weights"));
}

void Optimizer::set_output_array(ParamId param, const Array& output) {
  const std::size_t id = registry_->index_of(param);
  registry_->set_output(id,
                        is_none(output) ? View() : fold_writable(*registry_, id, output, "output"));
}

void Optimizer::set_grad_rows(ParamId param, std::span<const std::int64_t> rows,
                              const Gradient& values) {
  registry_->set_grad_rows(registry_->index_of(param), rows, values);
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

void Optimizer::average(ParamId param, const View& out) const {
  registry_->average(param, [&](std::size_t id) { return registry_->fold(id, out, "average"); });
}

void Optimizer::average_array(ParamId param, const Array& out) const {
  registry_->average(param,
                     [&](std::size_t id) { return fold_writable(*registry_, id, out, "average"); });
}

void Optimizer::save(const std::filesystem::path& path, const SaveOptions& options) const {
  registry_->save(path, options);
}
void Optimizer::save(std::span<std::byte> memory, const SaveOptions& options) const {
  registry_->save(memory, options);
}
std::size_t Optimizer::checkpoint_bytes(const SaveOptions& options) const {
  return registry_->checkpoint_bytes(options);
}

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
  registry_->wake(registry_->index_of(param));
  return registry_->state_part(registry_->index_of(param), 0)->state;
}

std::vector<Shard> Optimizer::shards() const {
  return registry_->sharding() != nullptr ? registry_->sharding()->shards() : std::vector<Shard>();
}

std::optional<ParamStats> Optimizer::stats(ParamId param) const {
  return registry_->stats(registry_->index_of(param));
}

}  // namespace spanstep
