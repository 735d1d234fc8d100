// Passes over the gradients alone.
#pragma once

#include "engine/phase.h"

namespace spanstep::internal {

/// Sets `squared_norm`, of the unscaled gradient: in every param, or only where the rule needs it.
void measure_gradients(const StepContext& context, std::span<BoundParam> params, bool all);

struct GuardResult {
  static constexpr std::size_t kNone = -1;

  [[nodiscard]] bool is_bad() const { return bad_param != kNone; }
  void add(const GuardResult& other) {
    squared_norm += other.squared_norm;
    bad_param = std::min(bad_param, other.bad_param);
  }

  double squared_norm = 0;  ///< Unscaled.
  /// The first whose scaled gradient holds NaN, Inf or a value whose square overflows.
  std::size_t bad_param = kNone;
};

/// For params that have all been measured.
GuardResult judge_gradients(std::span<const BoundParam> params, double grad_scale);

void zero_gradients(const StepContext& context, std::span<BoundParam> params);

}  // namespace spanstep::internal
