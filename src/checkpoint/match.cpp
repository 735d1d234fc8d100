#include "checkpoint/match.h"

#include "checkpoint/state_stream.h"
#include "engine/rule_json.h"
#include "exec/views.h"

namespace spanstep::internal::checkpoint {
namespace {

/// Other writers keep a convolution's four axes: neighboring ones may have been merged here.
bool fits_folded(const std::vector<std::int64_t>& stored, const View& view, bool may_merge) {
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

/// With no state but zeros and a master copy.
bool is_blank(const StoredParam& stored) {
  const bool never_stepped = stored.tensors.empty() || stored.step == 0;
  return never_stepped && std::ranges::all_of(stored.tensors, [](const auto& named) {
           return named.second.filled_runs == 0 || named.first == StateLayout::kMasterName;
         });
}

/// Whether a stored tensor is none that the options ask for. Weights of another precision do
/// without the master copy.
bool is_bookkeeping(std::string_view label) {
  return label == kStep || label == StateLayout::kMasterName || label == kAverageInWeights;
}

class Matcher {
 public:
  Matcher(const Catalog& catalog, const Contents& contents, const LoadOptions& options,
          std::string_view source)
      : catalog_(catalog), contents_(contents), options_(options), source_(source) {}

  LoadPlan run() {
    plan_.options = catalog_.options;
    match_params();
    for (const auto& [key, value] : contents_.header.metadata) {
      if (!key.starts_with(kKeyPrefix)) plan_.report.metadata[key] = value;
    }
    const bool loads_nothing = options_.partial && plan_.report.loaded == 0;
    if (contents_.is_native() && !options_.keep_options && !loads_nothing) {
      match_groups();
      match_options();
    }
    return std::move(plan_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail_mismatch(const Parts&... parts) const {
    fail_as(ErrorCode::mismatch, source_, ": ", parts...);
  }

  void leave_out(const std::string& name, const std::string& reason) {
    if (!options_.partial) fail_mismatch(Json{name}.shown(), ' ', reason);
    plan_.report.left_out.push_back({name, reason});
  }

  /// Why a stored tensor cannot be this one; empty if it can.
  [[nodiscard]] std::string objection(const Parameter& param, const State& state,
                                      const StateSpec& spec, const StoredTensor& stored) const {
    const View& view = spec.name.empty() ? param.binding.weights : state[spec.name];
    const safetensors::Entry& entry = *stored.entry;
    const std::string_view label = spec.name.empty() ? "weights" : spec.name;
    if (!state_type(entry))
      return text("has ", label, " as ", Json{entry.dtype}.shown(), ", not F64, F32, BF16 or F16");
    const std::vector<std::int64_t> shape = stored_axes(param, spec, state).shape();
    const bool may_be_folded = param.folding.is_in_order() || spec.axes == StateSpec::Axes::fixed;
    const bool may_merge =
        !contents_.is_native() && (!param.folding.is_declared() || view.size() == 1);
    if (entry.shape != shape && !(may_be_folded && fits_folded(entry.shape, view, may_merge))) {
      return text("has ", label, " in the shape ", shape_text(entry.shape), ", but needs ",
                  shape_text(shape));
    }
    if (!stored.is_finite || (spec.is_square && stored.has_negative)) return out_of_range(label);
    if (contents_.overflows(stored, view.dtype))
      return text("has a value in ", label, " that is too large for ", name_of(view.dtype));
    return {};
  }

  static std::string out_of_range(std::string_view label) {
    return text("has a value in ", label, " that is not finite or out of range");
  }

  /// Squares are lost first when another writer narrows its state, and the next step divides by
  /// them. Their moment comes earlier in the state, so it has been through `objection`.
  [[nodiscard]] std::string underflow(const StateLayout& layout, const StateSpec& spec,
                                      const StoredParam& stored) const {
    if (contents_.is_native() || spec.square_of.empty()) return {};
    const StoredTensor* moment =
        stored.find(*std::ranges::find(layout.specs, spec.square_of, &StateSpec::name));
    if (moment == nullptr || !contents_.is_zero_beside(*stored.find(spec), *moment)) return {};
    return text("has a zero in ", spec.name, " where ", spec.square_of,
                " has none: it underflowed, as it does in F16; save it as F32 or BF16");
  }

  /// Why the stored weights cannot be loaded, with the digits that their master copy adds.
  [[nodiscard]] std::string weights_objection(const Parameter& param,
                                              const StoredParam& stored) const {
    if (!stored.weights) return "has no weights in the checkpoint";
    const StoredTensor* master = stored.find(StateLayout::kMasterName);
    if (master != nullptr && (!state_type(*master->entry) || !master->is_finite ||
                              master->entry->shape != stored.weights->entry->shape))
      return text("has ", StateLayout::kMasterName, " that do not suit its weights");
    return objection(param, param.state.tensors(), kWeights, *stored.weights);
  }

  /// The options that a parameter was saved with, on its group's rule, which is of the same kind.
  [[nodiscard]] Rule saved_rule(const Parameter& param, std::size_t stored_group) const {
    Precision ignored;
    return read_rule(catalog_.group_of(param).rule,
                     {"group", rule_json(contents_.groups[stored_group], {})}, ignored);
  }

  /// Why the stored state cannot be loaded. It has to be whole under the options that it was saved
  /// with; other options may add tensors to it, which then start, or drop some.
  [[nodiscard]] std::string state_objection(const Parameter& param, const StoredParam& stored) {
    const Group& group = catalog_.group_of(param);
    if (!stored.group) return state_objection(param, stored, group.rule, param.state.tensors());
    if (!same_kind(contents_.groups[*stored.group], group.rule)) {
      return text("was saved under ", name_of(contents_.groups[*stored.group]),
                  ", but its rule is ", name_of(group.rule));
    }
    const std::pair key(param.group, *stored.group);
    if (!saved_rules_.contains(key)) saved_rules_.emplace(key, saved_rule(param, key.second));
    const Rule& rule = saved_rules_.at(key);
    State saved;
    try {
      saved = State(rule, param.binding.weights, group.precision);
    } catch (const Error& error) {
      return text("was saved with options that do not suit it: ", error.what());
    }
    return state_objection(param, stored, rule, saved);
  }

  [[nodiscard]] std::string state_objection(const Parameter& param, const StoredParam& stored,
                                            const Rule& rule, const State& saved) const {
    const StateLayout layout(rule, param.binding.weights, catalog_.group_of(param).precision);
    std::size_t count = 0;  // Of the stored tensors that the options ask for.
    for (const auto& [label, tensor] : stored.tensors) {
      if (is_bookkeeping(label)) continue;
      ++count;
      const StoredTensor* own = &tensor;
      if (std::ranges::none_of(layout.specs, [&](const StateSpec& spec) {
            return !spec.name.empty() && stored.find(spec) == own;
          })) {
        return text("has the tensor ", Json{std::string(label)}.shown(), ", which its ",
                    name_of(rule), " state does not");
      }
    }
    if (const StoredTensor* noted = stored.find(kAverageInWeights);
        noted != nullptr &&
        (noted->entry->dtype != "I64" ||
         noted->entry->shape != std::vector<std::int64_t>{Fingerprints().size()}))
      return out_of_range(kAverageInWeights);

    const bool stores_no_state = count == 0 && is_blank(stored);
    for (std::size_t k = 0; k < layout.specs.size(); ++k) {
      const StateSpec& spec = layout.specs[k];
      if (spec.name.empty()) continue;
      if (const StoredTensor* tensor = stored.find(spec)) {
        const bool is_there = find_tensor(param.state.tensors(), spec.name) != nullptr;
        std::string reason =
            objection(param, is_there ? param.state.tensors() : saved, spec, *tensor);
        if (reason.empty()) reason = underflow(layout, spec, stored);
        if (!reason.empty()) return reason;
      } else if (k < StateLayout::kMaster && !spec.is_unused && !stores_no_state) {
        // The master copy and the average start from the weights.
        return text("lacks the tensor ", spec.name, ", which ", name_of(rule), " needs");
      }
    }
    if (stores_no_state || stored.step) return {};
    if (stored.tensors.contains(kStep)) return out_of_range(kStep);
    return assumed_steps(param) ? ""
                                : text("lacks the step count, which ", name_of(rule), " needs");
  }

  [[nodiscard]] std::optional<std::int64_t> assumed_steps(const Parameter& param) const {
    const Rule& rule = catalog_.groups[param.group].rule;
    return definition_of(rule).needs(rule).assumed_steps;
  }

  [[nodiscard]] bool has_no_state(std::size_t id) const {
    return std::ranges::all_of(
        catalog_.params[id].state.tensors().tensors(),
        [](const StateTensor& tensor) { return StateLayout::is_reserved(tensor.name); });
  }

  void match_param(std::size_t id, const StoredParam& stored, bool file_has_state) {
    const Parameter& param = catalog_.params[id];
    if (!options_.weights && !file_has_state)
      return leave_out(param.name,
                       "has only weights in the checkpoint; the option weights loads those");
    const std::string of_state = state_objection(param, stored);
    const std::string of_weights = options_.weights ? weights_objection(param, stored) : "";
    if (!of_weights.empty()) return leave_out(param.name, of_weights);
    if (!of_state.empty() && !(options_.weights && options_.partial))
      return leave_out(param.name, of_state);
    if (options_.weights) param.check_bound();
    if (!of_state.empty()) {
      leave_out(param.name, of_state + "; its weights were loaded, and its state starts anew");
      return plan_.matches.push_back({id, &stored, 0, true, false});
    }
    if (stored.tensors.empty() && param.state.steps() > 0) {
      plan_.report.left_out.push_back(
          {param.name, text("has no state in the checkpoint, so that of its ", param.state.steps(),
                            " steps was reset")});
    }
    const std::int64_t steps =
        stored.tensors.empty() ? 0 : stored.step.value_or(assumed_steps(param).value_or(0));
    plan_.matches.push_back({id, &stored, steps, is_blank(stored)});
    ++plan_.report.loaded;
  }

  void match_params() {
    const bool file_has_state = std::ranges::any_of(contents_.params, [&](const auto& named) {
      return !named.second.tensors.empty() && catalog_.find(named.first);
    });
    for (std::size_t id = 0; id < catalog_.params.size(); ++id) {
      const std::string& name = catalog_.params[id].name;
      if (const auto entry = contents_.params.find(name); entry != contents_.params.end()) {
        match_param(id, entry->second, file_has_state);
      } else if (contents_.is_native() || !has_no_state(id) || options_.weights) {
        // Other writers list no parameter that has no state.
        leave_out(name, "is registered, but missing from the checkpoint");
      }
    }
    for (const auto& [name, stored] : contents_.params) {
      if (catalog_.find(name)) continue;
      // In another writer's file the name is a guess: the tensor may be weights or a buffer.
      const std::string_view label = stored.tensors.empty() ? "" : stored.tensors.begin()->first;
      leave_out(name, "is in the checkpoint, but not registered" +
                          (contents_.is_native() || label.empty()
                               ? ""
                               : "; it has the tensor " + Json{text(name, '.', label)}.shown()));
    }
  }

  /// A group takes the options that its parameters were saved with, whatever its number was.
  void match_groups() {
    std::map<std::size_t, const LoadPlan::Match*> first_members;
    for (const LoadPlan::Match& match : plan_.matches) {
      if (!match.has_state) continue;
      const Parameter& param = catalog_.params[match.param];
      const auto saved = [&](const LoadPlan::Match& member) {
        return rule_json(contents_.groups[*member.stored->group], {});
      };
      const auto [entry, is_first] = first_members.emplace(param.group, &match);
      const LoadPlan::Match& first = *entry->second;
      if (is_first) {
        Rule rule = saved_rules_.at({param.group, *match.stored->group});
        try {
          catalog_.check_rule(param.group, rule);
        } catch (const Error& error) {
          fail_mismatch("the options of \"", param.name,
                        "\" do not suit its group (keep_options leaves them out): ", error.what());
        }
        report_changes(GroupId(param.group), rule_json(catalog_.groups[param.group].rule, {}),
                       rule_json(rule, {}));
        plan_.rules.emplace(param.group, std::move(rule));
      } else if (first.stored->group != match.stored->group &&
                 saved(first).dump() != saved(match).dump()) {
        fail_mismatch('"', catalog_.params[first.param].name, "\" and \"", param.name,
                      "\" share a group, but were saved with different options; keep_options "
                      "leaves those out");
      }
    }
  }

  void report_changes(std::optional<GroupId> group, const Json& before, const Json& after) {
    for (auto& change : changes(group, before, after))
      plan_.report.changed.push_back(std::move(change));
  }

  void match_options() {
    const Json saved = to_json(stored_fields(bindable(contents_.options)));
    report_changes({}, to_json(stored_fields(plan_.options)), saved);
    JsonOptions("optimizer", saved).read("optimizer", stored_fields(plan_.options));
  }

  const Catalog& catalog_;
  const Contents& contents_;
  LoadOptions options_;
  std::string_view source_;
  /// By the group that a parameter is in, and the one that it was saved in.
  std::map<std::pair<std::size_t, std::size_t>, Rule> saved_rules_;
  LoadPlan plan_;
};

}  // namespace

LoadPlan match(const Catalog& catalog, const Contents& contents, const LoadOptions& options,
               std::string_view source) {
  return Matcher(catalog, contents, options, source).run();
}

}  // namespace spanstep::internal::checkpoint
