#pragma once

#include "engine/phase.h"

namespace spanstep::internal {

/// One of several callers that divide a parameter among them without talking to each other.
struct Part {
  int index = 0;
  int count = 1;
};

/// Takes one step for every parameter that is not idle. Nothing in it can
/// fail. Gradients must have been through `measure_gradients`.
void take_step(const StepContext& context, std::span<BoundParam> params, const Part& part = {});

}  // namespace spanstep::internal
