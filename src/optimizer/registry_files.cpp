// Saving and loading: what the checkpoint code is given, and the changes that a load makes.

#include <utility>

#include "checkpoint/load.h"
#include "checkpoint/save.h"
#include "optimizer/registry.h"

namespace spanstep::internal {

std::size_t Registry::checkpoint_bytes(const SaveOptions& options) {
  catalog.check_undamaged();
  if (options.weights) bindings.refresh(bindings.bound());
  return checkpoint::Saver(catalog, options).bytes();
}

/// `open(bytes)` makes the sink. Of a sharded optimizer's ranks the first has one, and any other
/// that wants a copy.
template <class Open>
void Registry::save_to(const SaveOptions& options, bool wants_copy, Open open) {
  std::optional<checkpoint::Saver> saver;
  catalog.execution->begin({"save", fields_of(bindable(options))}, [&] {
    catalog.check_undamaged();
    if (options.weights) bindings.refresh(bindings.bound());
    saver.emplace(catalog, options);
  });
  const auto write = [&] {
    if (catalog.execution->rank() != 0 && !wants_copy) return saver->write(nullptr);
    Sink sink = open(saver->bytes());
    saver->write(&sink);
  };
  catalog.execution->run(std::ref(write));
}

void Registry::save(const std::filesystem::path& path, const SaveOptions& options) {
  save_to(options, false, [&](std::int64_t) { return Sink(path); });
}

void Registry::save(std::span<std::byte> memory, const SaveOptions& options) {
  save_to(options, !memory.empty(), [&](std::int64_t bytes) { return Sink(memory, bytes); });
}

LoadReport Registry::load(const Source& source, const LoadOptions& options) {
  const FloatMode mode(FloatMode::keep);
  if (options.weights) {
    bindings.refresh(bindings.bound());
    bindings.memory().check_all();
  }
  checkpoint::Loader loader(catalog, source, options);
  checkpoint::LoadPlan& plan = loader.plan();
  NextStates states;
  for (const auto& [id, rule] : plan.rules) prepare_rule(id, rule, states);
  catalog.execution->sync();
  catalog.execution->place_new_params(plan.rules);

  // Nothing allocates from here on.
  const auto mark = [&](bool damaged) {
    for (const auto& match : plan.matches) {
      catalog.damaged_count +=
          int{damaged} - int{std::exchange(catalog.params[match.param].is_damaged, damaged)};
    }
  };
  mark(true);
  for (auto& [id, rule] : plan.rules) adopt_rule(id, rule, states);
  for (const auto& match : plan.matches) {
    loader.fill(match);
    if (options.weights) bindings.write_back(match.param, Bindings::Use::weights);
  }
  catalog.options = plan.options;
  mark(false);
  return std::move(plan.report);
}

template <class Origin>
LoadReport Registry::load_from(const Origin& origin, LoadOptions options) {
  std::optional<Source> source;
  LoadReport report;
  const auto open = [&] {
    if (catalog.execution->rank() == 0) source.emplace(origin);
  };
  const auto read = [&](const Source& shared) { report = load(shared, options); };
  catalog.execution->agree({"load", fields_of(options)}, std::ref(open));
  catalog.execution->read(source ? &*source : nullptr, std::ref(read));
  return report;
}

LoadReport Registry::load(const std::filesystem::path& path, const LoadOptions& options) {
  return load_from(path, options);
}

LoadReport Registry::load(std::span<const std::byte> memory, const LoadOptions& options) {
  return load_from(memory, options);
}

}  // namespace spanstep::internal
