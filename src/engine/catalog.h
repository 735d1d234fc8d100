// All that checkpoints and sharding see of an optimizer. They change only the values of its state
// and weights.
#pragma once

#include <optional>
#include <string>

#include "engine/state_check.h"
#include "engine/state_layout.h"
#include "exec/folding.h"
#include "spanstep/optimizer.h"

namespace spanstep::internal {

struct GroupInfo {
  const Rule& rule;
  const Precision& precision;
};

struct ParamInfo {
  /// Throws if the weights have no memory.
  void check_bound() const {
    if (binding.weights.data == nullptr && binding.weights.size() > 0)
      fail(Subject{"weights", name}, ": none are bound; call set_weights_array first");
  }

  const std::string& name;
  std::size_t group;
  const Binding& binding;
  const State& state;  ///< Of the whole parameter. Its memory is reached through `state_part`.
  std::int64_t step;
  const Folding& folding;
  bool is_blank;  ///< Its state counts as zeros, but has never been written and must not be read.
};

/// The state of consecutive elements of a parameter.
struct StatePart {
  const State& state;
  int owner = 0;  ///< The rank that has its memory.
  bool is_here = true;
  Extents first = {};  ///< Its place in the parameter.
};

class Catalog {
 public:
  [[nodiscard]] virtual const OptimizerOptions& options() const = 0;
  [[nodiscard]] virtual Isa isa() const = 0;

  [[nodiscard]] virtual std::size_t group_count() const = 0;
  [[nodiscard]] virtual GroupInfo group(std::size_t id) const = 0;
  /// Throws unless the group and its parameters could take the rule.
  virtual void check_rule(std::size_t group, const Rule& rule) const = 0;

  [[nodiscard]] virtual std::size_t param_count() const = 0;
  [[nodiscard]] virtual ParamInfo param(std::size_t id) const = 0;
  [[nodiscard]] virtual std::optional<std::size_t> find(std::string_view name) const = 0;

  /// A parameter's parts in the order of its elements; empty past the last.
  [[nodiscard]] virtual std::optional<StatePart> state_part(std::size_t param,
                                                            std::size_t number) const = 0;
  /// Gives all ranks the owner's bytes.
  virtual void share(std::span<std::byte> bytes, int owner) const = 0;

 protected:
  ~Catalog() = default;
};

/// `StateLayout::for_each` for one parameter.
template <class Visit>
void for_each_tensor(const Catalog& catalog, std::size_t id, Visit visit) {
  const ParamInfo param = catalog.param(id);
  const GroupInfo group = catalog.group(param.group);
  StateLayout(group.rule, param.binding.weights, group.precision).for_each(param.state, visit);
}

}  // namespace spanstep::internal
