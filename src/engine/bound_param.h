// One parameter, worked out for a step: its operands in the order of the walk, and its tasks.
#pragma once

#include <bitset>

#include "engine/state_check.h"
#include "engine/state_layout.h"
#include "spanstep/optimizer.h"

namespace spanstep::internal {

struct BoundParam {
  using Tensors = std::bitset<StateLayout::kAverage + 1>;  ///< By the indices of `StateLayout`.

  BoundParam() = default;
  /// With no gradient it is idle. With a shard, the binding and the state are that shard's. The
  /// rule must outlive it.
  BoundParam(const Rule& options, const Precision& precision, const Binding& binding,
             const State& tensors, const Shard* shard = nullptr);

  [[nodiscard]] bool is_idle() const { return rule == nullptr; }

  /// Adds to `starting` the rule's tensors that the step under way has to start.
  void find_starts() {
    if (step == 1 || (witness != nullptr && *witness == 0)) starting |= from_weights;
  }

  /// Confines the step to some rows, for each of which `values` has one.
  void list_rows(const std::int64_t* rows, const ConstView& values);

  /// Turns [matrices, rows, columns] into the order of the walk, and back.
  [[nodiscard]] Extents oriented(const Extents& axes) const {
    return by_columns ? swap_lines(axes) : axes;
  }

  /// The extent in the order of the walk, with lines as long as the operands allow. For rules that
  /// treat all elements alike.
  [[nodiscard]] Extents joined_extent() const;

  const Rule* rule = nullptr;
  const RuleDefinition* definition = nullptr;
  ParamId id = {};
  std::size_t slot = 0;        ///< As in `Parameter`.
  std::int64_t step = 0;       ///< The number of the last step taken, or of the one under way.
  std::uint64_t identity = 0;  ///< Tells parameters apart in stochastic rounding.

  Tasks tasks;
  RuleScratch scratch;
  Sides sides;
  bool by_columns = false;
  bool is_sparse = false;
  bool writes_change = false;
  bool needs_norm = false;
  bool rounds_randomly = false;
  DType moment_type = DType::f32;
  Tensors from_weights;             ///< Those of the rule that start as the weights.
  const double* witness = nullptr;  ///< The number that `StateSpec::witness` names for those.

  // Set anew in each step.
  bool moves = false;       ///< It has a gradient, on this rank or on another.
  bool is_shared = false;   ///< Its tasks run one after another, each on all threads.
  double squared_norm = 0;  ///< Of the unscaled gradient, if that was measured.
  /// Its own scratch. The guard keeps its partial sums here, and then the rule
  /// `RuleScratch::carry`.
  void* carry = nullptr;
  Tensors starting;             ///< These take the true weights, just before the step moves them.
  bool undoes_average = false;  ///< The weights hold the rule's average, and are turned back then.

  Grid gradient;
  Grid weights;
  Grid target;
  Grid index;  ///< The strides of row-major indices within the whole parameter.
  std::int64_t first_index = 0;
  Sweep sweep;                                ///< Of the gradient alone.
  const std::int64_t* listed_rows = nullptr;  ///< If there are any, the boxes are of the gradient.

  std::int64_t state_stride = 0;  ///< Of the per-weight tensors, from line to line.
  std::int64_t slot_pitch = 0;    ///< Elements from slot to slot.
  int narrow_count = 0;           ///< As in `kernels::Block`.
  Grid master;
  Grid average;
  int state_count = 0;  ///< One past the last that is there.
  /// By the rule's indices. A tensor that is not per weight is dense, and has no strides here.
  std::array<Grid, kernels::kMaxState> state;
};

}  // namespace spanstep::internal
