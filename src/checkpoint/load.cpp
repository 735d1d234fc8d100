// Matches a verified checkpoint with the registered parameters, and only then changes them.
#include <utility>

#include "base/crc32.h"
#include "checkpoint/contents.h"
#include "checkpoint/shuttle.h"
#include "engine/rule_json.h"
#include "engine/state_check.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

using namespace checkpoint;

/// Other writers keep a convolution's four axes: neighboring ones may have been merged here.
bool fits_shape(const std::vector<std::int64_t>& stored, const View& view, bool may_merge) {
  if (!may_merge) return std::ranges::equal(stored, std::span(view.shape).first(view.rank));
  std::size_t next = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    std::int64_t side = 1;
    while (side != view.shape[axis]) {
      if (next == stored.size() || __builtin_mul_overflow(side, stored[next++], &side))
        return false;
    }
  }
  return std::all_of(stored.begin() + static_cast<std::ptrdiff_t>(next), stored.end(),
                     [](std::int64_t side) { return side == 1; });
}

class Loader {
 public:
  Loader(Registry& registry, const Source& source, const LoadOptions& options)
      : registry_(registry),
        source_(source),
        options_(options),
        shuttle_(registry),
        contents_(source, shuttle_.buffer()) {}

  LoadReport run() {
    match_params();
    if (contents_.is_native() && !options_.keep_options) match_groups();
    if (registry_.sharding) {
      registry_.sharding->collective().sync();
      registry_.sharding->place_new_params(rules_);
    }
    apply();
    return std::move(report_);
  }

 private:
  struct Match {
    std::size_t index;
    const StoredParam* stored;
  };

  template <class... Parts>
  [[noreturn]] void fail_mismatch(const Parts&... parts) const {
    fail_as(ErrorCode::mismatch, source_.name(), ": ", parts...);
  }

  void leave_out(const std::string& name, const std::string& reason) {
    if (!options_.partial) fail_mismatch(Json{name}.shown(), ' ', reason);
    report_.left_out.push_back({name, reason});
  }

  /// Why the stored state cannot be this parameter's; empty if it can.
  [[nodiscard]] std::string objection(const Parameter& param, const StoredParam& stored) const {
    const Group& group = registry_.groups[registry_.index_of(param.group)];
    const char* rule = name_of(group.rule);
    if (stored.group && contents_.groups[*stored.group].index() != group.rule.index()) {
      return text("was saved under ", name_of(contents_.groups[*stored.group]),
                  ", but its rule is ", rule);
    }
    for (const auto& [label, entry] : stored.tensors) {
      if (label != kStep && find_tensor(param.state, label) == nullptr) {
        return text("has the tensor ", Json{std::string(label)}.shown(), ", which its ", rule,
                    " state does not");
      }
    }
    for (const auto& [label, view] : param.state.tensors()) {
      const auto tensor = stored.tensors.find(label);
      if (tensor == stored.tensors.end()) {
        if (label == kMaster) continue;  // It starts again from the weights.
        return text("lacks the tensor ", label, ", which ", rule, " needs");
      }
      const safetensors::Entry& entry = *tensor->second;
      if (!state_type(entry))
        return text("has ", label, " as ", Json{entry.dtype}.shown(), ", not F32, BF16 or F16");
      if (!fits_shape(entry.shape, view, !contents_.is_native())) {
        return text("has ", label, " in the shape ", shape_text(entry.shape), ", but needs ",
                    shape_text(view));
      }
    }
    if (!stored.flaw.empty())
      return text("has a value in ", stored.flaw, " that is not finite or out of range");
    // PyTorch's Muon keeps no count, as the rules with one moment need none.
    if (!stored.step && group.plan.method.has_second)
      return text("lacks the step count, which ", rule, " needs");
    return {};
  }

  void match_params() {
    for (std::size_t index = 0; index < registry_.params.size(); ++index) {
      const Parameter& param = registry_.params[index];
      const auto stored = contents_.params.find(param.name);
      if (stored == contents_.params.end()) {
        leave_out(param.name, "is registered, but missing from the checkpoint");
      } else if (const std::string reason = objection(param, stored->second); !reason.empty()) {
        leave_out(param.name, reason);
      } else {
        matches_.push_back({index, &stored->second});
      }
    }
    for (const auto& [name, stored] : contents_.params) {
      if (!registry_.ids.contains(name))
        leave_out(name, "is in the checkpoint, but not registered");
    }
    report_.loaded = std::ssize(matches_);
  }

  /// A group takes the options that its parameters were saved with, whatever its number was.
  void match_groups() {
    std::map<GroupId, const Match*> first_members;
    for (const Match& match : matches_) {
      const Parameter& param = registry_.params[match.index];
      const Rule& rule = contents_.groups[*match.stored->group];
      const auto [entry, is_first] = first_members.emplace(param.group, &match);
      const Match& first = *entry->second;
      if (is_first) {
        try {
          registry_.check_rule(param.group, rule);
        } catch (const Error& error) {
          fail_mismatch("the options of \"", param.name,
                        "\" do not suit its group (keep_options leaves them out): ", error.what());
        }
        rules_.emplace(param.group, rule);
      } else if (first.stored->group != match.stored->group &&
                 rule_json(rule, {}).dump() != rule_json(rules_.at(param.group), {}).dump()) {
        fail_mismatch('"', registry_.params[first.index].name, "\" and \"", param.name,
                      "\" share a group, but were saved with different options; keep_options "
                      "leaves those out");
      }
    }
  }

  /// With no entry, zeros.
  void fill(std::size_t param, const StateTensor& tensor, const safetensors::Entry* entry) const {
    std::uint32_t crc = 0;
    shuttle_.move(param, tensor.name, entry == nullptr ? tensor.view.dtype : *state_type(*entry),
                  Direction::to_view, [&](std::int64_t offset, std::span<std::byte> part) {
                    if (entry == nullptr) {
                      std::ranges::fill(part, std::byte{0});
                    } else {
                      source_.read(contents_.header.data_start + entry->begin + offset, part);
                      crc = crc32(part, crc);
                    }
                  });
    if (entry != nullptr && crc != contents_.crcs.at(entry)) {
      fail_as(ErrorCode::io, source_.name(), ": it changed while it was being loaded; load again");
    }
  }

  void mark_matches(bool damaged) {
    for (const Match& match : matches_) {
      const bool was = std::exchange(registry_.params[match.index].damaged, damaged);
      registry_.damaged_count += int{damaged} - int{was};
    }
  }

  /// Allocates nothing. Only a read that worked a moment ago can fail.
  void apply() {
    mark_matches(true);
    for (auto& [group, rule] : rules_) registry_.adopt_rule(group, rule);
    for (const auto& [index, stored] : matches_) {
      for (const StateTensor& tensor : registry_.params[index].state.tensors()) {
        const auto entry = stored->tensors.find(tensor.name);
        fill(index, tensor, entry == stored->tensors.end() ? nullptr : entry->second);
      }
      registry_.jobs[index].step = stored->step.value_or(0);
    }
    if (contents_.is_native() && !options_.keep_options) {
      registry_.options.check_finite = contents_.options.check_finite;
      registry_.options.max_grad_norm = contents_.options.max_grad_norm;
      registry_.options.seed = contents_.options.seed;
    }
    mark_matches(false);
  }

  Registry& registry_;
  const Source& source_;
  LoadOptions options_;
  Shuttle shuttle_;
  Contents contents_;
  std::vector<Match> matches_;
  std::map<GroupId, Rule> rules_;
  LoadReport report_;
};

/// Of a sharded optimizer's ranks the first alone reads, and passes each part on. So all judge the
/// same bytes, and need no common file system.
template <class Origin>
LoadReport load_from(Registry& registry, const Origin& origin, LoadOptions options) {
  if (!registry.sharding) return Loader(registry, Source(origin), options).run();
  Collective& collective = registry.sharding->collective();
  std::optional<Source> source;
  registry.sharding->agree({"load", fields_of(options)}, [&] {
    if (collective.rank() == 0) source.emplace(origin);
  });
  LoadReport report;
  collective.run([&] {
    std::int64_t size = source ? source->size() : 0;
    collective.broadcast(std::as_writable_bytes(std::span(&size, 1)), 0);
    const Source relay(collective.text_of(0, source ? source->name() : ""), size,
                       [&](std::int64_t offset, std::span<std::byte> bytes) {
                         if (source) source->read(offset, bytes);
                         collective.sync();
                         collective.broadcast(bytes, 0);
                       });
    report = Loader(registry, relay, options).run();
  });
  return report;
}

}  // namespace
}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

LoadReport Optimizer::load(const std::filesystem::path& path, const LoadOptions& options) {
  return load_from(*registry_, path, options);
}

LoadReport Optimizer::load(std::span<const std::byte> memory, const LoadOptions& options) {
  return load_from(*registry_, memory, options);
}

}  // namespace spanstep
