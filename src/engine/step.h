#pragma once

#include "engine/phase.h"

namespace spanstep::internal {

/// One of several callers that divide a job among them without talking to each other.
struct Share {
  int part = 0;
  int parts = 1;
};

/// Takes one step for every job that is not idle. Nothing in it can fail. Gradients must have been
/// through `measure_gradients`.
void take_step(const Crew& crew, std::span<Job> jobs, const Share& share = {});

}  // namespace spanstep::internal
