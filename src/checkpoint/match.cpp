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

/// With no state, or none but zeros.
bool is_blank(const StoredParam& stored) {
  const bool never_stepped = stored.tensors.empty() || stored.step == 0;
  return never_stepped && std::ranges::all_of(stored.tensors, [](const auto& named) {
           return named.second.is_zero;
         });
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
    const bool loads_nothing = options_.partial && plan_.matches.empty();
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
  [[nodiscard]] std::string objection(const Parameter& param, const StateSpec& spec,
                                      const View& view, const StoredTensor& stored) const {
    const safetensors::Entry& entry = *stored.entry;
    const std::string_view label = spec.name.empty() ? "weights" : spec.name;
    if (!state_type(entry))
      return text("has ", label, " as ", Json{entry.dtype}.shown(), ", not F64, F32, BF16 or F16");
    const std::vector<std::int64_t> shape = stored_axes(param, spec).shape();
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
  [[nodiscard]] std::string underflow(const StateSpec& spec, const StoredParam& stored) const {
    const auto moment = stored.tensors.find(spec.square_of);
    if (contents_.is_native() || spec.square_of.empty() || moment == stored.tensors.end() ||
        !contents_.is_zero_beside(stored.tensors.at(spec.name), moment->second)) {
      return {};
    }
    return text("has a zero in ", spec.name, " where ", spec.square_of,
                " has none: it underflowed, as it does in F16; save it as F32 or BF16");
  }

  /// The same for a parameter's whole state.
  [[nodiscard]] std::string objection(std::size_t id, const StoredParam& stored) const {
    const Parameter& param = catalog_.params[id];
    const Rule& rule = catalog_.groups[param.group].rule;
    if (stored.group && !same_kind(contents_.groups[*stored.group], rule)) {
      return text("was saved under ", name_of(contents_.groups[*stored.group]),
                  ", but its rule is ", name_of(rule));
    }
    for (const auto& [label, tensor] : stored.tensors) {
      // Weights of another precision do without the master copy.
      if (label != kStep && label != StateLayout::kMasterName &&
          find_tensor(param.state.tensors(), label) == nullptr) {
        return text("has the tensor ", Json{std::string(label)}.shown(), ", which its ",
                    name_of(rule), " state does not");
      }
    }
    std::string reason;
    if (options_.weights) {
      reason = stored.weights ? objection(param, kWeights, param.binding.weights, *stored.weights)
                              : "has no weights in the checkpoint";
    }
    const bool stores_no_state = is_blank(stored) && stored.tensors.size() <= 1;
    if (stores_no_state) return reason;
    for_each_tensor(catalog_, id, [&](std::size_t k, const StateSpec& spec, const View& view) {
      if (!reason.empty()) return;
      if (const auto tensor = stored.tensors.find(spec.name); tensor != stored.tensors.end()) {
        reason = objection(param, spec, view, tensor->second);
        if (reason.empty()) reason = underflow(spec, stored);
      } else if (k != StateLayout::kMaster) {  // That one starts again from the weights.
        reason = text("lacks the tensor ", spec.name, ", which ", name_of(rule), " needs");
      }
    });
    if (!reason.empty() || stored.step) return reason;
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
        [](const StateTensor& tensor) { return tensor.name == StateLayout::kMasterName; });
  }

  void match_params() {
    for (std::size_t id = 0; id < catalog_.params.size(); ++id) {
      const Parameter& param = catalog_.params[id];
      const auto entry = contents_.params.find(param.name);
      if (entry == contents_.params.end()) {
        // Other writers list no such parameter.
        if (!contents_.is_native() && has_no_state(id) && !options_.weights) continue;
        leave_out(param.name, "is registered, but missing from the checkpoint");
      } else if (const std::string reason = objection(id, entry->second); !reason.empty()) {
        leave_out(param.name, reason);
      } else {
        const StoredParam& stored = entry->second;
        if (options_.weights) param.check_bound();
        const std::int64_t steps =
            stored.tensors.empty() ? 0 : stored.step.value_or(assumed_steps(param).value_or(0));
        plan_.matches.push_back({id, &stored, steps, is_blank(stored)});
      }
    }
    for (const auto& [name, stored] : contents_.params) {
      if (!catalog_.find(name)) leave_out(name, "is in the checkpoint, but not registered");
    }
    plan_.report.loaded = std::ssize(plan_.matches);
  }

  /// A group takes the options that its parameters were saved with, whatever its number was.
  void match_groups() {
    std::map<std::size_t, const LoadPlan::Match*> first_members;
    for (const LoadPlan::Match& match : plan_.matches) {
      const Parameter& param = catalog_.params[match.param];
      const auto saved = [&](const LoadPlan::Match& member) {
        return rule_json(contents_.groups[*member.stored->group], {});
      };
      const auto [entry, is_first] = first_members.emplace(param.group, &match);
      const LoadPlan::Match& first = *entry->second;
      if (is_first) {
        Precision ignored;
        Rule rule = read_rule(catalog_.groups[param.group].rule, {"group", saved(match)}, ignored);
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
  LoadPlan plan_;
};

}  // namespace

LoadPlan match(const Catalog& catalog, const Contents& contents, const LoadOptions& options,
               std::string_view source) {
  return Matcher(catalog, contents, options, source).run();
}

}  // namespace spanstep::internal::checkpoint
