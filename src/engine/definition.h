// All that the engine, checkpoints and sharding know of a rule. docs/architecture.md walks through
// writing one.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "base/fields.h"
#include "exec/grid.h"
#include "simd/block.h"
#include "spanstep/shard.h"

namespace spanstep::internal {

class BlockLoader;
struct BoundParam;
struct Json;
struct StepContext;

/// One of a rule's state tensors. Its memory is all zeros until a step starts it.
struct StateSpec {
  enum class Axes {
    weights,    ///< The shape of the weights.
    slots,      ///< `count` arrays of that shape.
    rows,       ///< That shape with one column.
    columns,    ///< That shape with one row. Only for `Whole::parameter`.
    flat_rows,  ///< [matrices * rows]
    blocks,     ///< [matrices * rows * blocks in a row]: the scales of 8-bit state.
    fixed,      ///< [count]. Every shard has all of it, and must give it the same values.
  };
  enum class Storage {
    moment,   ///< As the group's `state_dtype` says, or f64 if the arithmetic is.
    precise,  ///< The type of the arithmetic.
    bf16,
    f32,
    f64,
  };
  enum class Start { zeros, weights };

  [[nodiscard]] bool is_per_weight() const { return axes == Axes::weights || axes == Axes::slots; }

  std::string_view name = {};  ///< Empty if these options do without the tensor.
  Axes axes = Axes::weights;
  Storage storage = Storage::moment;
  std::int64_t count = 1;
  bool is_square = false;  ///< A loaded value must not be negative.
  /// An earlier tensor of the same shape, beside whose values this one's cannot be zero.
  std::string_view square_of = {};
  Start start = Start::zeros;
  /// For `Start::weights`: the name of a `fixed` f64 tensor that the rule makes positive in every
  /// step. While that is zero the state is fresh, whatever the step count says, and this tensor is
  /// started. Without a witness, it starts at step 1 alone.
  std::string_view witness = {};
  std::string_view alias = {};  ///< Its name in another writer's files, if that differs.
  bool is_unused = false;       ///< No step reads it under these options, so a file may lack it.
  /// The two tensors that replace it under `state_dtype` i8. A rule that names them orders its
  /// moments as narrow_kernels.h does, and runs its kernel through `walk_narrow`.
  struct {
    std::string_view codes = {};
    std::string_view scales = {};
  } narrow = {};
};

/// A kernel finds each tensor under its index here.
using StateSpecs = std::array<StateSpec, kernels::kMaxState>;

struct RuleNeeds {
  /// What cannot be divided among ranks.
  enum class Whole { element, part_of_matrix, parameter };

  Whole whole = Whole::element;
  bool gradient_norm = false;  ///< `BoundParam::squared_norm`, even with the guard off.
  bool takes_doubles = false;  ///< For float64 weights it computes, and keeps its state, in double.
  bool every_element = false;  ///< An element cannot miss a step, so gradients cannot be sparse.
  /// The step count to assume for another writer's state that has none. Empty if it matters.
  std::optional<std::int64_t> assumed_steps = {};
};

/// The sides, as [matrices, rows, columns], of what is stepped and of the parameter that it is a
/// shard of. Without sharding they are the same.
struct Sides {
  Extents own = {};
  Extents whole = {};
  bool is_flat = false;
};

inline Sides sides_of(const ConstView& weights, const Shard* shard = nullptr) {
  return {extent_of(weights), shard == nullptr ? extent_of(weights) : shard->whole,
          weights.rank == 1};
}

/// In bytes, for any layout.
struct RuleScratch {
  std::int64_t carry = 0;  ///< The parameter's own throughout a step: sums between stages.
  std::int64_t task = 0;   ///< For a task, on its worker.
  /// For a task that may run on all threads, through `run_shared`. 0 if there are none.
  std::int64_t shareable = 0;
  std::int64_t shareable_tasks = 0;
  /// Too large to give each worker room for as a matter of course. Each gets it only if those rooms
  /// together stay within the sum of all parameters' allowances.
  bool is_large = false;
  std::int64_t allowance = 0;

  friend bool operator==(const RuleScratch&, const RuleScratch&) = default;
};

/// How a step divides a parameter. Every stage has one task for each box.
struct Tasks {
  Tiling boxes;
  std::int64_t cost = 0;  ///< Of one, in the units of `Threads::run`.
  int stages = 1;
  /// So many tasks in a row depend on each other, and go to one part of a stateless call.
  std::int64_t linked = 1;
};

/// The weights to evaluate are w + share * (tensor - w).
struct Evaluation {
  [[nodiscard]] bool uses_weights() const { return tensor.empty() || share != 1; }
  [[nodiscard]] double of(double w, double value) const { return w + share * (value - w); }

  std::string_view tensor = {};
  double share = 1;
};

struct StepNumber {
  /// The share of a warm-up that has passed with this step.
  [[nodiscard]] double warmed(std::int64_t warmup_steps) const {
    return t >= warmup_steps ? 1 : static_cast<double>(t) / static_cast<double>(warmup_steps);
  }

  std::int64_t t = 1;  ///< The parameter's own count, from 1.
  double lr_scale = 1;
};

/// A constant: each call gets the options, as the alternative of `Rule` that this defines. Only the
/// checks may throw or allocate. Rules derive from it through `TypedRule`.
class RuleDefinition {
 public:
  constexpr explicit RuleDefinition(const RuleNeeds& own_needs = {}) : needs_(own_needs) {}

  /// As JSON and checkpoints spell it.
  [[nodiscard]] virtual const char* name(const Rule& options) const = 0;
  [[nodiscard]] virtual Fields fields(Rule& options) const = 0;
  /// Throws for options that are each in range, but do not go together.
  virtual void check(const Rule& options) const = 0;
  /// Throws unless the options suit a parameter with these sides.
  virtual void check_sides(const Rule& options, const Extents& whole,
                           const Subject& weights) const = 0;

  [[nodiscard]] virtual StateSpecs state(const Rule& options, int rank) const = 0;
  /// Keeps the names of the state alive, if they are not literals.
  [[nodiscard]] virtual std::shared_ptr<const void> name_owner(const Rule& /*options*/) const {
    return {};
  }

  /// For a rule whose own weights are not those to evaluate.
  [[nodiscard]] virtual std::optional<Evaluation> evaluation(const Rule& /*options*/) const {
    return {};
  }

  [[nodiscard]] virtual RuleNeeds needs(const Rule& /*options*/) const { return needs_; }
  /// For `Whole::part_of_matrix`: the least run of whole rows that can step alone.
  [[nodiscard]] virtual std::int64_t unit_rows(const Rule& /*options*/,
                                               const Extents& /*whole*/) const {
    return 1;
  }
  /// The time for one value, where an elementwise rule with two moments takes 1.
  [[nodiscard]] virtual double cost(const Rule& /*options*/, const Extents& /*whole*/) const {
    return 1;
  }
  [[nodiscard]] virtual RuleScratch scratch(const Rule& /*options*/, const Sides& /*sides*/) const {
    return {};
  }
  /// Called when a parameter with at least one value is bound.
  [[nodiscard]] virtual Tasks divide(const BoundParam& param) const = 0;

  /// Calls `scalars.set`. Parameters with the same options and step number share the result.
  virtual void set_scalars(const Rule& options, const StepNumber& step,
                           kernels::StepScalars& scalars) const = 0;
  /// On one thread, when the tasks of the stage before have ended: the place to add up their sums.
  virtual void begin(int /*stage*/, const BoundParam& /*param*/,
                     const StepContext& /*context*/) const {}
  virtual void run(int stage, const BoundParam& param, std::int64_t task,
                   BlockLoader& loader) const = 0;
  /// In place of `run`, for a task too large for one thread. It must give the same bits.
  virtual void run_shared(const BoundParam& /*param*/, std::int64_t /*task*/,
                          const StepContext& /*context*/) const {}

 protected:
  ~RuleDefinition() = default;

 private:
  RuleNeeds needs_;
};

template <class Options>
const RuleDefinition& definition_for();

/// These two are in rules/list.cpp.
const RuleDefinition& definition_of(const Rule& rule);
/// The rule that JSON calls so, with its defaults. Throws if there is none.
Rule rule_named(const Json* name, std::string_view owner);

/// What the struct of every rule ends with. The engine carries these out.
struct GroupOptions {
  bool maximize = false;
  std::optional<double> average_decay = {};
};

GroupOptions group_options(const Rule& rule);

/// The rule's own, and those of `GroupOptions`.
Fields fields_of(Rule& rule);
Fields fields_of(Precision& precision);

/// Throws for a precision that is out of range, or that the rule does not have.
void check_precision(const Rule& rule, const Precision& precision);

/// Whether one can replace the other in a group, as far as their names tell.
bool same_kind(const Rule& a, const Rule& b);

/// The type that the rule computes in, for weights of this type.
DType arithmetic_type(const Rule& rule, DType weights);

/// Throws for flat weights under a rule that needs rows.
void check_rank(const Rule& rule, const ConstView& weights, std::string_view name);

/// Throws unless the rule can take a whole parameter of this shape.
void check_fit(const Rule& rule, const ConstView& weights, std::string_view name);

}  // namespace spanstep::internal
