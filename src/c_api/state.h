#pragma once

#include "spanstep/c_api.h"
#include "spanstep/state.h"

namespace spanstep::internal::c_api {

spanstep_state to_c(const State& state);

/// `needed`, with the host's views in place of its own.
State with_views(State needed, const spanstep_state* host);

}  // namespace spanstep::internal::c_api
