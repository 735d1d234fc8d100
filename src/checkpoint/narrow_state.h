// Moves moments between 8 bits and a wider type.
#pragma once

#include "engine/param_state.h"

namespace spanstep::internal {

/// Fills the moments of `to` from those of the whole parameter in `from`. Exactly one of the two
/// has codes of 8 bits.
void convert_moments(const Rule& rule, const State& from, const StatePart& to, Isa isa);

}  // namespace spanstep::internal
