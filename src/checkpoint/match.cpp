#include "checkpoint/match.h"

#include "checkpoint/state_stream.h"
#include "engine/rule_json.h"
#include "exec/views.h"

namespace spanstep::internal::checkpoint {
namespace {

/// Whether the shapes are equal but for sides of 1, which do not change the order of the elements.
bool same_but_for_ones(std::vector<std::int64_t> a, std::vector<std::int64_t> b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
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

constexpr const char* kAdvice = "; register it by add_array, in the file's own shape and axes";

class Matcher {
 public:
  Matcher(const Catalog& catalog, const Contents& contents, const LoadOptions& options,
          std::string_view source)
      : catalog_(catalog), contents_(contents), options_(options), source_(source) {}

  LoadPlan run() {
    plan_.options = catalog_.options;
    plan_.report.weights =
        options_.weights.value_or(std::ranges::any_of(contents_.params, [&](const auto& named) {
          return named.second.weights && catalog_.find(named.first) != nullptr;
        }));
    match_params();
    for (const auto& [key, value] : contents_.header.metadata) {
      if (!key.starts_with(kKeyPrefix)) plan_.report.metadata[key] = value;
    }
    const bool loads_nothing = options_.partial && plan_.report.loaded == 0;
    if (contents_.is_native() && !options_.keep_options && !loads_nothing) {
      match_groups();
      match_options();
    }
    for (const auto& [param, group] : plan_.moves)
      plan_.rules.emplace(group, catalog_.groups[group].rule);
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
    const View& view = spec.name.empty() ? param.weights() : state[spec.name];
    const safetensors::Entry& entry = *stored.entry;
    const std::string_view label = spec.name.empty() ? "weights" : spec.name;
    const bool is_codes = view.dtype == DType::i8;
    if (!state_type(entry) || (state_type(entry) == DType::i8) != is_codes) {
      return text("has ", label, " as ", Json{entry.dtype}.shown(), ", not ",
                  is_codes ? "I8" : "F64, F32, BF16 or F16");
    }
    const std::vector<std::int64_t> shape =
        stored_axes(param.places.folding(), spec, state).shape();
    // What was saved from a view has the shape that the rule sees.
    const bool is_as_seen = param.places.folding().is_in_order() &&
                            std::ranges::equal(entry.shape, std::span(view.shape).first(view.rank));
    const bool fits =
        contents_.is_native() ? entry.shape == shape : same_but_for_ones(entry.shape, shape);
    if (!fits && !is_as_seen) {
      return text("has ", label, " in the shape ", shape_text(entry.shape), ", but needs ",
                  shape_text(shape), param.is_view && !contents_.is_native() ? kAdvice : "");
    }
    if (!stored.is_finite || (spec.is_square && stored.has_negative)) return out_of_range(label);
    if (contents_.overflows(stored, view.dtype))
      return text("has a value in ", label, " that is too large for ", name_of(view.dtype));
    return {};
  }

  /// Why the file's axes may be other than the parameter's, although their sides are the same.
  [[nodiscard]] std::string axes_objection(const Parameter& param,
                                           const StoredParam& stored) const {
    if (!stored.blocks.empty() && stored.blocks != blocks_of(param)) {
      return "has 8-bit state whose blocks run along other axes than it has now; register it with "
             "the axes and the order in memory that it had";
    }
    const char* const order = order_of(param);
    if (order == nullptr) return {};
    if (!contents_.is_native() && param.is_view && is_column_major(param.weights())) {
      return text("is a transposed view with equal sides, so the file may hold it either way round",
                  kAdvice);
    }
    if (stored.order.empty() || stored.order == order) return {};
    return text("was saved from ",
                param.is_view ? "an array, whose axes are not a view's"
                              : "a view, whose axes are not this array's",
                "; register it as it was");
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
    if (master != nullptr &&
        (state_type(*master->entry).value_or(DType::i8) == DType::i8 || !master->is_finite ||
         master->entry->shape != stored.weights->entry->shape))
      return text("has ", StateLayout::kMasterName, " that do not suit its weights");
    return objection(param, param.state.tensors(), kWeights, *stored.weights);
  }

  /// The options that a parameter was saved with, on its group's rule, which is of the same kind.
  [[nodiscard]] Rule saved_rule(const Parameter& param, std::size_t stored_group) const {
    Precision ignored;
    return read_rule(catalog_.groups[plan_.group_of(param)].rule,
                     {"group", rule_json(contents_.groups[stored_group], {})}, ignored);
  }

  /// Why the stored state cannot be loaded. It has to be whole under the options that it was saved
  /// with; other options may add tensors to it, which then start, or drop some.
  [[nodiscard]] std::string state_objection(const Parameter& param, const StoredParam& stored) {
    const Group& group = catalog_.groups[plan_.group_of(param)];
    if (stored.group && !same_kind(contents_.groups[*stored.group], group.rule)) {
      return text("was saved under ", name_of(contents_.groups[*stored.group]),
                  ", but its rule is ", name_of(group.rule));
    }
    const std::pair key(plan_.group_of(param), stored.group.value_or(0));
    if (stored.group && !saved_rules_.contains(key))
      saved_rules_.emplace(key, saved_rule(param, key.second));
    const Rule& rule = stored.group ? saved_rules_.at(key) : group.rule;
    const Precision precision = stored_precision(group, stored);
    State saved;
    try {
      saved = State(rule, param.weights(), precision);
    } catch (const Error& error) {
      return text("was saved with options that do not suit it: ", error.what());
    }
    const StateLayout layout(rule, param.weights(), precision);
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
    const Rule& rule = catalog_.groups[plan_.group_of(param)].rule;
    return definition_of(rule).needs(rule).assumed_steps;
  }

  [[nodiscard]] static bool has_no_state(const Parameter& param) {
    return std::ranges::all_of(param.state.tensors().tensors(), [](const StateTensor& tensor) {
      return StateLayout::is_reserved(tensor.name);
    });
  }

  /// Whether its shape sent it to a partner, and it was saved under the matrix rule instead.
  [[nodiscard]] bool goes_back(const Parameter& param, const StoredParam& stored) const {
    if (!param.passed_on_by || !stored.group) return false;
    const Group& matrix = catalog_.groups[*param.passed_on_by];
    const Group& partner = catalog_.group_of(param);
    const Rule& saved = contents_.groups[*stored.group];
    return matrix.precision == partner.precision && same_kind(saved, matrix.rule) &&
           (!same_kind(saved, partner.rule) || stored.group == param.passed_on_by);
  }

  void match_param(Parameter& param, const StoredParam& stored, bool file_has_state) {
    const bool with_weights = plan_.report.weights;
    if (!with_weights && !file_has_state)
      return leave_out(param.name,
                       "has only weights in the checkpoint, and the option weights is off");
    if (const std::string reason = axes_objection(param, stored); !reason.empty())
      return leave_out(param.name, reason);
    if (goes_back(param, stored)) plan_.moves[&param] = *param.passed_on_by;
    const std::string of_state = state_objection(param, stored);
    const std::string of_weights = with_weights ? weights_objection(param, stored) : "";
    if (!of_state.empty() || !of_weights.empty()) plan_.moves.erase(&param);
    if (!of_weights.empty()) return leave_out(param.name, of_weights);
    if (!of_state.empty() && !(with_weights && options_.partial))
      return leave_out(param.name, of_state);
    if (with_weights && param.weights().data == nullptr && param.weights().size() > 0) {
      fail(Subject{"weights", param.name}, ": none are bound, but ", source_,
           " has them; give them memory, or turn the option weights off");
    }
    if (!of_state.empty()) {
      leave_out(param.name, of_state + "; its weights were loaded, and its state starts anew");
      return plan_.matches.push_back({&param, &stored, 0, true, false});
    }
    if (stored.tensors.empty() && param.state.steps() > 0) {
      plan_.report.left_out.push_back(
          {param.name, text("has no state in the checkpoint, so that of its ", param.state.steps(),
                            " steps was reset")});
    }
    const std::int64_t steps =
        stored.tensors.empty() ? 0 : stored.step.value_or(assumed_steps(param).value_or(0));
    plan_.matches.push_back({&param, &stored, steps, is_blank(stored)});
    ++plan_.report.loaded;
  }

  void match_params() {
    const bool file_has_state = std::ranges::any_of(contents_.params, [&](const auto& named) {
      return !named.second.tensors.empty() && catalog_.find(named.first) != nullptr;
    });
    for (const auto& param : catalog_.params) {
      const std::string& name = param->name;
      if (const auto entry = contents_.params.find(name); entry != contents_.params.end()) {
        match_param(*param, entry->second, file_has_state);
      } else if (contents_.is_native() || !has_no_state(*param) || plan_.report.weights) {
        // Other writers list no parameter that has no state.
        leave_out(name, "is registered, but missing from the checkpoint");
      }
    }
    for (const auto& [name, stored] : contents_.params) {
      if (catalog_.find(name) != nullptr) continue;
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
      const Parameter& param = *match.param;
      const std::size_t group = plan_.group_of(param);
      const auto saved = [&](const LoadPlan::Match& member) {
        return rule_json(contents_.groups[*member.stored->group], {});
      };
      const auto [entry, is_first] = first_members.emplace(group, &match);
      const LoadPlan::Match& first = *entry->second;
      if (is_first) {
        Rule rule = saved_rules_.at({group, *match.stored->group});
        try {
          catalog_.check_kind(group, rule);
          for (const auto& [id, member] : catalog_.groups[group].members) {
            if (plan_.group_of(*member) == group) catalog_.check_rule(*member, rule);
          }
        } catch (const Error& error) {
          fail_mismatch("the options of \"", param.name,
                        "\" do not suit its group (keep_options leaves them out): ", error.what());
        }
        report_changes(GroupId(group), rule_json(catalog_.groups[group].rule, {}),
                       rule_json(rule, {}));
        plan_.rules.emplace(group, std::move(rule));
      } else if (first.stored->group != match.stored->group &&
                 saved(first).dump() != saved(match).dump()) {
        fail_mismatch('"', first.param->name, "\" and \"", param.name,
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

Precision stored_precision(const Group& group, const StoredParam& stored) {
  const StateSpec first = definition_of(group.rule).state(group.rule, 2)[0];
  Precision precision = group.precision;
  if (precision.state_dtype == DType::i8 && stored.find(first) != nullptr)
    precision.state_dtype = DType::f32;
  if (!first.narrow.codes.empty() && stored.find(first.narrow.codes) != nullptr)
    precision.state_dtype = DType::i8;
  return precision;
}

LoadPlan match(const Catalog& catalog, const Contents& contents, const LoadOptions& options,
               std::string_view source) {
  return Matcher(catalog, contents, options, source).run();
}

}  // namespace spanstep::internal::checkpoint
