// An optimizer's groups and parameters: all that checkpoints and sharding see of it.
#pragma once

#include <deque>
#include <string>

#include "engine/execution.h"
#include "exec/folding.h"
#include "spanstep/optimizer.h"

namespace spanstep::internal {

struct Group {
  Rule rule;
  Rule spare;  ///< Takes a new rule first, so that one with a list needs no allocation.
  Precision precision;
  std::vector<std::size_t> members = {};
  std::optional<std::size_t> partner = {};  ///< Of a recipe's matrix group.
};

struct Parameter {
  /// Throws if the weights have no memory.
  void check_bound() const;
  [[nodiscard]] bool has_copy() const {
    return places.weights.data != binding.weights.data ||
           places.gradient.data != binding.gradient.data ||
           places.output.data != binding.output.data;
  }

  std::string name;
  std::size_t group = 0;
  Folding folding;
  Binding binding;  ///< What steps use.
  ParamState state;
  Binding places;           ///< Each `Operand::place`: the same, unless steps use a copy.
  bool is_damaged = false;  ///< By a load whose file failed between its two readings.
};

struct Catalog {
  /// These two throw for an id that is not there.
  [[nodiscard]] std::size_t index_of(GroupId group) const;
  [[nodiscard]] std::size_t index_of(ParamId param) const;
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;
  [[nodiscard]] const Group& group_of(const Parameter& param) const { return groups[param.group]; }

  /// Throws unless the group and its parameters could take the rule. Returns whether that would add
  /// or drop tensors of their state.
  bool check_rule(std::size_t group, const Rule& rule) const;
  void check_undamaged() const;

  OptimizerOptions options;
  Isa isa = Isa::baseline;
  // Deques, because bound parameters, reports and `ids` point into their elements.
  std::deque<Group> groups;
  std::deque<Parameter> params;
  std::map<std::string_view, std::size_t> ids;
  std::int64_t damaged_count = 0;
  std::unique_ptr<Execution> execution = std::make_unique<Execution>();
};

/// `StateLayout::for_each` for one parameter.
template <class Visit>
void for_each_tensor(const Catalog& catalog, std::size_t id, Visit visit) {
  const Parameter& param = catalog.params[id];
  const Group& group = catalog.group_of(param);
  StateLayout(group.rule, param.binding.weights, group.precision)
      .for_each(param.state.tensors(), visit);
}

}  // namespace spanstep::internal
