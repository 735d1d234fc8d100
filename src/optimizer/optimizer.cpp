#include "spanstep/optimizer.h"

#include "optimizer/registry.h"
#include "shard/sharding.h"

namespace spanstep {

using namespace internal;

namespace {

Group& find_group(Registry& registry, GroupId id) {
  return registry.catalog.groups[registry.catalog.index_of(id)];
}

Parameter& find_param(Registry& registry, ParamId id) {
  return registry.catalog.params[registry.catalog.index_of(id)];
}

using Use = Bindings::Use;

void bind_array(Registry& registry, ParamId param, Use use, const Array& array) {
  const std::size_t id = registry.catalog.index_of(param);
  if (array.data == nullptr && use == Use::weights) return registry.bindings.unbind_weights(id);
  if (array.data == nullptr && array.rank == 0) return registry.bindings.bind(id, use, ConstView());
  registry.bindings.bind(id, use, array, array.writable);
}

template <class Given>
void write_average(Registry& registry, ParamId param, const Given& out) {
  registry.average(param, [&](const Parameter& own) {
    return Operand().moved_to(out, own.folding, Operand::Access::write, {"average", own.name});
  });
}

}  // namespace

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

GroupId Optimizer::add_group(const Rule& rule, const Precision& precision) {
  return GroupId(registry_->add_groups({&rule, 1}, precision));
}

RecipeGroups Optimizer::add_recipe(const Recipe& recipe, const Precision& precision) {
  const RecipeRules rules = rules_of(recipe);
  const std::size_t first =
      registry_->add_groups(std::array{rules.matrix, rules.partner}, precision);
  registry_->catalog.groups[first].partner = first + 1;
  return {GroupId(first), GroupId(first + 1)};
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient) {
  return ParamId(registry_->add(registry_->catalog.index_of(group), name, Operand(weights),
                                Folding(weights), gradient, nullptr));
}

ParamId Optimizer::add(RecipeGroups groups, std::string_view name, const View& weights,
                       const Gradient& gradient, Role role) {
  // Unlike an array, a view with one row or one column is a matrix like any other.
  const bool is_matrix = takes_matrix_rule({.role = role, .rank = weights.rank});
  return add(is_matrix ? groups.matrix : groups.partner, name, weights, gradient);
}

ParamId Optimizer::add(GroupId group, std::string_view name, const View& weights,
                       const Gradient& gradient, const State& state) {
  return ParamId(registry_->add(registry_->catalog.index_of(group), name, Operand(weights),
                                Folding(weights), gradient, &state));
}

ParamId Optimizer::add_array(GroupId group, std::string_view name, const Array& weights,
                             const Axes& axes) {
  std::size_t id = registry_->catalog.index_of(group);
  const Subject subject = {"weights", name};
  if (!weights.writable) fail(subject, ": they are const");
  const Folding folding(weights, axes, subject);
  const Operand operand = Operand().moved_to(weights, folding, Operand::Access::write, subject);
  const View& view = operand.view();
  const Extents extent = extent_of(view);
  if (!takes_matrix_rule({.rank = view.rank, .rows = extent[1], .columns = extent[2]}))
    id = registry_->catalog.groups[id].partner.value_or(id);
  return ParamId(registry_->add(id, name, operand, folding, {}, nullptr));
}

void Optimizer::set_grad(ParamId param, const Gradient& gradient) {
  registry_->bindings.bind(registry_->catalog.index_of(param), Use::gradient, gradient.view,
                           gradient.writable);
}

void Optimizer::set_weights(ParamId param, const View& weights) {
  registry_->bindings.bind(registry_->catalog.index_of(param), Use::weights, weights);
}

void Optimizer::set_output(ParamId param, const View& output) {
  registry_->bindings.bind(registry_->catalog.index_of(param), Use::output, output);
}

void Optimizer::set_grad_array(ParamId param, const Array& gradient) {
  bind_array(*registry_, param, Use::gradient, gradient);
}

void Optimizer::set_weights_array(ParamId param, const Array& weights) {
  bind_array(*registry_, param, Use::weights, weights);
}

void Optimizer::set_output_array(ParamId param, const Array& output) {
  bind_array(*registry_, param, Use::output, output);
}

void Optimizer::set_grad_rows(ParamId param, std::span<const std::int64_t> rows,
                              const Gradient& values) {
  registry_->bindings.bind_rows(registry_->catalog.index_of(param), rows, values);
}

void Optimizer::follow(ParamId param, std::function<Location()> locate) {
  registry_->bindings.follow(registry_->catalog.index_of(param), std::move(locate));
}

void Optimizer::set_lr(GroupId group, double lr) {
  Rule& rule = find_group(*registry_, group).rule;
  check(name_of(rule), {{"lr", &lr}});
  std::visit([&](auto& options) { options.lr = lr; }, rule);
  registry_->catalog.execution->group_changed(std::size_t(group));
}

void Optimizer::set_threads(int threads) {
  OptimizerOptions next = options();
  next.threads = threads;
  set_options(next);
}

void Optimizer::set_rule(GroupId group, const Rule& rule) {
  registry_->set_rule(registry_->catalog.index_of(group), rule);
}

void Optimizer::set_step_count(ParamId param, std::int64_t steps) {
  check("optimizer", {{"the step count", &steps, between(0, 0x1p62)}});
  find_param(*registry_, param).state.set_steps(steps);
  registry_->catalog.execution->param_changed(std::size_t(param));
}

void Optimizer::set_options(const OptimizerOptions& options) { registry_->set_options(options); }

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

void Optimizer::average(ParamId param, const View& out) const {
  write_average(*registry_, param, out);
}

void Optimizer::average_array(ParamId param, const Array& out) const {
  write_average(*registry_, param, out);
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

std::size_t Optimizer::scratch_bytes() const { return registry_->stepper.scratch_bytes(); }
void Optimizer::set_scratch(std::span<std::byte> memory) { registry_->stepper.set_scratch(memory); }

const StepReport& Optimizer::last_report() const { return registry_->stepper.last_report; }
const OptimizerOptions& Optimizer::options() const { return registry_->catalog.options; }
Isa Optimizer::isa() const { return registry_->catalog.isa; }
std::int64_t Optimizer::group_count() const { return std::ssize(registry_->catalog.groups); }
std::int64_t Optimizer::param_count() const { return std::ssize(registry_->catalog.params); }
std::vector<Shard> Optimizer::shards() const { return registry_->catalog.execution->shards(); }
Rule Optimizer::rule(GroupId group) const { return find_group(*registry_, group).rule; }
std::string_view Optimizer::name(ParamId param) const { return find_param(*registry_, param).name; }

Precision Optimizer::precision(GroupId group) const {
  return find_group(*registry_, group).precision;
}

std::optional<ParamId> Optimizer::find(std::string_view name) const {
  const std::optional<std::size_t> id = registry_->catalog.find(name);
  return id ? std::optional(ParamId(*id)) : std::nullopt;
}

GroupId Optimizer::group(ParamId param) const {
  return GroupId(find_param(*registry_, param).group);
}

std::int64_t Optimizer::step_count(ParamId param) const {
  return find_param(*registry_, param).state.steps();
}

const State& Optimizer::state(ParamId param) const {
  Parameter& own = find_param(*registry_, param);
  if (registry_->catalog.execution->is_sharded()) {
    fail_as(ErrorCode::unsupported, Subject{"state", own.name},
            ": it is divided among the ranks; a checkpoint has it whole");
  }
  own.state.expose();
  return own.state.tensors();
}

std::optional<ParamStats> Optimizer::stats(ParamId param) const {
  return registry_->stepper.stats[registry_->catalog.index_of(param)];
}

}  // namespace spanstep
