// Passes over the gradients alone.
#pragma once

#include "engine/phase.h"

namespace spanstep::internal {

/// Sets `squared_norm`, of the unscaled gradient: in every param, or only where the rule needs it.
void measure_gradients(const StepContext& context, std::span<BoundParam> params, bool all);

/// What the guard and `ParamStats` add up over parts of a step. The three numbers are squared
/// norms.
struct Sums {
  static constexpr ParamId kNone{std::numeric_limits<std::int64_t>::max()};

  [[nodiscard]] bool is_bad() const { return bad_param != kNone; }
  void add(const Sums& other) {
    gradient += other.gradient;
    change += other.change;
    weights += other.weights;
    bad_param = std::min(bad_param, other.bad_param);
  }

  double gradient = 0;  ///< Unscaled.
  double change = 0;
  double weights = 0;
  /// The first whose scaled gradient holds NaN, Inf or a value whose square overflows.
  ParamId bad_param = kNone;
};

/// For params that have all been measured.
Sums judge_gradients(std::span<const BoundParam> params, double grad_scale);

void zero_gradients(const StepContext& context, std::span<BoundParam> params);

}  // namespace spanstep::internal
