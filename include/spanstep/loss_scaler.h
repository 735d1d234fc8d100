// Dynamic loss scaling (Micikevicius et al.), for gradients that would underflow in float16.
#pragma once

#include <cstdint>

#include "spanstep/version.h"

namespace spanstep {

/// Multiply the loss by `scale`, step with a `grad_scale` of its inverse and the guard on, and tell
/// `update` whether the step was applied. To resume, restore `scale` and `good_steps`.
struct SPANSTEP_API LossScaler {
  double scale = 65536;  ///< Within 2^-24 and 2^48. Refused steps take it down to 2^-14 at most.
  double growth_factor = 2;
  double backoff_factor = 0.5;  ///< After a step that the guard refused.
  /// So many good steps in a row make it grow; below a scale of 1, so many times the scale.
  std::int64_t growth_interval = 2000;
  std::int64_t good_steps = 0;  ///< Since it last changed.

  void update(bool applied);
};

}  // namespace spanstep
