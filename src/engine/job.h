// One parameter, worked out for the engine: its operands in the order of the walk, and its tasks.
#pragma once

#include "engine/method.h"
#include "exec/grid.h"
#include "spanstep/shard.h"

namespace spanstep::internal {

/// Longer rows are measured in parts of this length, which threads can share.
inline constexpr std::int64_t kRowPart = 16384;

/// The most values in a box of rows that is walked by columns.
inline constexpr std::int64_t kCrossValues = 1 << 19;

/// A rule, which must outlive it, and what follows from that rule.
struct Plan {
  explicit Plan(const Rule& options) : rule(&options), method(method_of(options)) {}

  const Rule* rule;
  Method method;
};

/// The caller's memory for one parameter.
struct Binding {
  View weights = {};
  ConstView gradient = {};
  View output = {};
};

/// Throws unless the gradient and the output, where there are any, suit the weights, and the
/// state lies apart from all three.
void check_binding(const Binding& binding, const State& state, std::string_view name);

struct Job {
  Job() = default;
  /// With no gradient the job is idle. With a shard, the binding and the state are that shard's.
  Job(const Plan& rule_plan, const Binding& binding, const State& state,
      const Shard* shard = nullptr);

  /// Takes over what outlasts a binding.
  void continue_from(const Job& other) {
    param = other.param;
    step = other.step;
    identity = other.identity;
  }

  /// Turns [matrices, rows, columns] into the order of the walk, and back.
  [[nodiscard]] Extents oriented(const Extents& axes) const {
    return by_columns ? swap_lines(axes) : axes;
  }

  const Plan* plan = nullptr;  ///< Null if idle.
  std::size_t param = 0;       ///< Its place in the registry.
  std::int64_t step = 0;       ///< The number of the last step taken.
  std::uint64_t identity = 0;  ///< Tells parameters apart in stochastic rounding.

  /// Element rules: boxes of the joined grids. Row rules: boxes of rows. Else the pieces. The last
  /// two are in [matrices, rows, columns], whatever the order of the walk.
  Tiling tiling;
  std::int64_t box_cost = 0;
  Extents extent = {};          ///< [matrices, rows, columns]
  std::int64_t whole_rows = 0;  ///< Of each matrix; a shard may have fewer.
  bool by_columns = false;
  bool writes_change = false;

  Grid gradient;
  Grid first;
  Grid second;
  Grid weights;
  Grid target;
  Grid master;
  Grid index;  ///< The strides of row-major indices within the whole parameter.
  std::int64_t first_index = 0;

  Grid first_slots;
  Grid second_slots;
  kernels::Slots slots;
  float* priorities = nullptr;
  float* row_moments = nullptr;

  Sweep sweep;  ///< Of the gradient alone.

  // Set anew in each step.
  double squared_norm = 0;
  void* partials = nullptr;
  bool alone = true;  ///< Each piece is one task, not a series of phases.
};

/// The largest piece, as [1, rows, columns], of a parameter or a shard with these sides.
Extents piece_of(const Iteration& iteration, const Extents& extent, const Shard* shard = nullptr);

}  // namespace spanstep::internal
