// An optimizer's groups and parameters: all that checkpoints and sharding see of it.
#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "engine/execution.h"
#include "engine/places.h"

namespace spanstep::internal {

struct Group {
  Rule rule;
  Rule spare;  ///< Takes a new rule first, so that one with a list needs no allocation.
  Precision precision;
  std::optional<GroupId> partner = {};  ///< Takes those of its new parameters that are no matrices.
  std::map<ParamId, Parameter*> members = {};
};

struct Parameter {
  Parameter(std::string_view own_name, const Array& weights, const Axes& axes)
      : name(own_name), places(name, weights, axes) {}

  [[nodiscard]] const View& weights() const { return places.weights(); }
  /// A view for it has its shape or, if it was given as an array, may hold that flat.
  [[nodiscard]] Array as_array(const ConstView& view, bool is_writable,
                               std::string_view role) const;

  const std::string name;
  Places places;
  ParamState state;
  ParamId id = {};
  std::size_t slot = 0;  ///< Its index in `Catalog::params`, which a removal may change.
  std::size_t group = 0;
  std::optional<std::size_t> passed_on_by = {};  ///< The matrix group that sent it to its partner.
  /// It was given as a view, whose axes are the rule's and need not be those of the host's files.
  bool is_view = false;
  bool is_damaged = false;  ///< By a load whose file failed between its two readings.
  std::optional<ParamStats> stats = {};
};

class Catalog {
 public:
  /// These two throw for an id that is not there.
  [[nodiscard]] std::size_t index_of(GroupId group) const;
  [[nodiscard]] Parameter& param(ParamId id) const;
  /// Null if there is none.
  [[nodiscard]] Parameter* find(std::string_view name) const;
  [[nodiscard]] const Group& group_of(const Parameter& param) const { return groups[param.group]; }

  /// Gives it `next_id` and a slot. If that throws, nothing has changed.
  Parameter& insert(std::unique_ptr<Parameter> param);
  /// The last parameter takes its slot.
  void erase(Parameter& param) noexcept;
  /// `Places::bind`, and then `note_change`. The second turns a view into an array.
  void bind(Parameter& param, Places::Use use, const Array& array);
  void bind(Parameter& param, Places::Use use, const ConstView& view, bool is_writable);

  /// The one signal to the caches: the parameter in this slot is new, or has other places, state or
  /// options.
  void note_change(std::size_t slot, Change change = Change::any) noexcept;
  /// Calls `learn(param, change)` for each that has changed since the last call.
  void take_changes(const std::function<void(Parameter&, Change)>& learn);

  /// Throws unless the parameter could take the rule. Returns whether that would add or drop
  /// tensors of its state.
  bool check_rule(const Parameter& param, const Rule& rule) const;
  /// Throws unless the rule is valid, and of the group's kind.
  void check_kind(std::size_t group, const Rule& rule) const;
  void check_undamaged() const;

  OptimizerOptions options;
  Isa isa = Isa::baseline;
  std::deque<Group> groups;  ///< A deque, because bound parameters point to the rules.
  std::vector<std::unique_ptr<Parameter>> params;
  std::int64_t next_id = 0;
  std::int64_t damaged_count = 0;
  std::unique_ptr<Execution> execution = std::make_unique<Execution>();

 private:
  std::unordered_map<ParamId, Parameter*> by_id_;
  std::unordered_map<std::string_view, Parameter*> by_name_;
  std::vector<std::size_t> changed_slots_;  ///< Has room for every slot.
  std::vector<Change> change_of_slot_;
};

/// `StateLayout::for_each` for one parameter.
template <class Visit>
void for_each_tensor(const Catalog& catalog, const Parameter& param, Visit visit) {
  const Group& group = catalog.group_of(param);
  StateLayout(group.rule, param.weights(), group.precision).for_each(param.state.tensors(), visit);
}

}  // namespace spanstep::internal
