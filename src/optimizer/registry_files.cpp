// Saving and loading: who does what on a sharded optimizer, and the changes that a load makes.

#include <utility>

#include "checkpoint/load.h"
#include "checkpoint/save.h"
#include "optimizer/registry.h"

namespace spanstep::internal {

std::optional<StatePart> Registry::state_part(std::size_t param, std::size_t number) const {
  if (sharding_) return sharding_->state_part(param, number);
  return number == 0 ? std::optional(StatePart{params_[param].state}) : std::nullopt;
}

void Registry::share(std::span<std::byte> bytes, int owner) const {
  if (!sharding_) return;
  sharding_->collective().sync();
  sharding_->collective().broadcast(bytes, owner);
}

void Registry::check_undamaged() const {
  if (damaged_count_ == 0) return;
  fail_as(ErrorCode::io,
          "a file failed while it was being loaded, and the state is incomplete; load again");
}

std::size_t Registry::checkpoint_bytes(const SaveOptions& options) {
  check_undamaged();
  return checkpoint::Saver(*this, options).bytes();
}

/// `open(bytes)` makes the sink. Of a sharded optimizer's ranks the first has one, and any other
/// that wants a copy.
template <class Open>
void Registry::save_to(const SaveOptions& options, bool wants_copy, Open open) {
  std::optional<checkpoint::Saver> saver;
  const auto prepare = [&] {
    check_undamaged();
    if (options.weights) relocate(bound_);
    saver.emplace(*this, options);
  };
  const auto write = [&] {
    Sink sink = open(saver->bytes());
    saver->write(&sink);
  };
  if (!sharding_) {
    prepare();
    return write();
  }
  sharding_->agree({"save", fields_of(bindable(options))}, prepare);
  sharding_->place_new_params();
  Collective& collective = sharding_->collective();
  collective.run([&] { collective.rank() == 0 || wants_copy ? write() : saver->write(nullptr); });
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
    relocate(bound_);
    memory_map_.check_all();
  }
  checkpoint::Loader loader(*this, source, options);
  checkpoint::LoadPlan& plan = loader.plan();
  if (sharding_) {
    sharding_->collective().sync();
    sharding_->place_new_params(plan.rules);
  }

  // Nothing allocates from here on.
  const auto mark = [&](bool damaged) {
    for (const auto& match : plan.matches) {
      damaged_count_ += int{damaged} - int{std::exchange(params_[match.param].damaged, damaged)};
    }
  };
  mark(true);
  for (auto& [id, rule] : plan.rules) adopt_rule(id, rule);
  for (const auto& match : plan.matches) {
    if (!match.is_blank) wake(match.param);
    loader.fill(match);
    set_step_count(match.param, match.step);
  }
  options_ = plan.options;
  mark(false);
  return std::move(plan.report);
}

/// Of a sharded optimizer's ranks the first alone reads, and passes each part on. So all judge the
/// same bytes, and need no common file system.
template <class Origin>
LoadReport Registry::load_from(const Origin& origin, LoadOptions options) {
  if (!sharding_) return load(Source(origin), options);
  Collective& collective = sharding_->collective();
  std::optional<Source> source;
  sharding_->agree({"load", fields_of(options)}, [&] {
    if (collective.rank() == 0) source.emplace(origin);
  });
  LoadReport report;
  collective.run([&] {
    std::int64_t size = source ? source->size() : 0;
    collective.broadcast(std::as_writable_bytes(std::span(&size, 1)), 0);
    const Source relay(collective.text_of(0, source ? source->name() : ""), size,
                       [&](std::int64_t offset, std::span<std::byte> bytes) {
                         if (source) source->read(offset, bytes);
                         share(bytes, 0);
                       });
    report = load(relay, options);
  });
  return report;
}

LoadReport Registry::load(const std::filesystem::path& path, const LoadOptions& options) {
  return load_from(path, options);
}

LoadReport Registry::load(std::span<const std::byte> memory, const LoadOptions& options) {
  return load_from(memory, options);
}

}  // namespace spanstep::internal
