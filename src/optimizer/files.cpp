// Saving and loading: what the checkpoint code is given, and the changes that a load makes.

#include "checkpoint/load.h"
#include "checkpoint/save.h"
#include "optimizer/registry.h"

namespace spanstep {

using namespace internal;

namespace {

checkpoint::Saver saver_for(Registry& registry, const SaveOptions& options) {
  registry.catalog.check_undamaged();
  if (options.weights) registry.stepper.refresh();
  return {registry.catalog, options};
}

/// `open(bytes)` makes the sink. Of a sharded optimizer's ranks the first has one, and any other
/// that wants a copy.
template <class Open>
void save_to(Registry& registry, const SaveOptions& options, bool wants_copy, Open open) {
  Execution& execution = *registry.catalog.execution;
  std::optional<checkpoint::Saver> saver;
  execution.begin({"save", fields_of(bindable(options))},
                  [&] { saver.emplace(saver_for(registry, options)); });
  const auto write = [&] {
    if (execution.rank != 0 && !wants_copy) return saver->write(nullptr);
    Sink sink = open(saver->bytes());
    saver->write(&sink);
  };
  execution.run(std::ref(write));
}

LoadReport load_source(Registry& registry, const Source& source, const LoadOptions& options) {
  const FloatMode mode(FloatMode::keep);
  Catalog& catalog = registry.catalog;
  if (options.weights != false) registry.stepper.refresh();
  checkpoint::Loader loader(catalog, source, options);
  checkpoint::LoadPlan& plan = loader.plan();
  if (plan.report.weights) registry.stepper.memory.check_all();
  const auto next_rule = [&](const Parameter& param) -> const Rule& {
    const auto rule = plan.rules.find(plan.group_of(param));
    return rule != plan.rules.end() ? rule->second : catalog.group_of(param).rule;
  };
  RuleChange change(catalog);
  for (const auto& param : catalog.params) change.prepare(*param, next_rule(*param));
  for (const auto& match : plan.matches) loader.make_room(match, next_rule(*match.param));
  catalog.execution->place(std::ref(next_rule));

  // Nothing allocates from here on.
  const auto mark = [&](bool damaged) {
    for (const auto& match : plan.matches)
      catalog.damaged_count += int{damaged} - int{std::exchange(match.param->is_damaged, damaged)};
  };
  mark(true);
  for (const auto& [param, group] : plan.moves) {
    auto member = catalog.groups[param->group].members.extract(param->id);
    catalog.groups[param->group = group].members.insert(std::move(member));
  }
  for (auto& [group, rule] : plan.rules) change.apply(group, rule);
  for (const auto& match : plan.matches) {
    loader.fill(match);
    if (plan.report.weights)
      match.param->places.exchange(Places::Use::weights, Direction::to_view, catalog.isa);
  }
  catalog.options = plan.options;
  mark(false);
  return std::move(plan.report);
}

template <class Origin>
LoadReport load_from(Registry& registry, const Origin& origin, LoadOptions options) {
  Execution& execution = *registry.catalog.execution;
  std::optional<Source> source;
  LoadReport report;
  const auto open = [&] {
    if (execution.rank == 0) source.emplace(origin);
  };
  const auto read = [&](const Source& shared) { report = load_source(registry, shared, options); };
  execution.agree({"load", fields_of(options)}, std::ref(open));
  execution.read(source ? &*source : nullptr, std::ref(read));
  return report;
}

}  // namespace

std::size_t Optimizer::checkpoint_bytes(const SaveOptions& options) const {
  return saver_for(*registry_, options).bytes();
}

void Optimizer::save(const std::filesystem::path& path, const SaveOptions& options) const {
  save_to(*registry_, options, false, [&](std::int64_t) { return Sink(path); });
}

void Optimizer::save(std::span<std::byte> memory, const SaveOptions& options) const {
  save_to(*registry_, options, !memory.empty(),
          [&](std::int64_t bytes) { return Sink(memory, bytes); });
}

LoadReport Optimizer::load(const std::filesystem::path& path, const LoadOptions& options) {
  return load_from(*registry_, path, options);
}

LoadReport Optimizer::load(std::span<const std::byte> memory, const LoadOptions& options) {
  return load_from(*registry_, memory, options);
}

}  // namespace spanstep
