// Passes over the gradients alone.
#pragma once

#include "engine/phase.h"

namespace spanstep::internal {

/// Sets `squared_norm`, of the unscaled gradient: in every job, or only where the rule needs it.
void measure_gradients(const Crew& crew, std::span<Job> jobs, bool all);

struct Verdict {
  static constexpr std::size_t kNone = -1;

  [[nodiscard]] bool is_bad() const { return bad_param != kNone; }
  void add(const Verdict& other) {
    squared_norm += other.squared_norm;
    bad_param = std::min(bad_param, other.bad_param);
  }

  double squared_norm = 0;  ///< Unscaled.
  /// The first whose scaled gradient holds NaN, Inf or a value whose square overflows.
  std::size_t bad_param = kNone;
};

/// For jobs that have all been measured.
Verdict judge_gradients(std::span<const Job> jobs, double grad_scale);

void zero_gradients(const Crew& crew, std::span<Job> jobs);

}  // namespace spanstep::internal
