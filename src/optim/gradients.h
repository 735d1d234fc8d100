// Passes over the gradients alone.
#pragma once

#include <optional>

#include "optim/phase.h"

namespace spanstep {

/// Sets `squared_norm`, of the unscaled gradient: in every job, or only where the rule needs it.
void measure_gradients(const Crew& crew, std::span<Job> jobs, bool all);

struct Verdict {
  double norm = 0;
  /// The first job whose scaled gradient holds NaN, Inf or a value whose square overflows.
  std::optional<std::size_t> bad_job = {};
};

/// For jobs that have all been measured.
Verdict judge_gradients(std::span<const Job> jobs, double grad_scale);

void zero_gradients(const Crew& crew, std::span<Job> jobs);

}  // namespace spanstep
