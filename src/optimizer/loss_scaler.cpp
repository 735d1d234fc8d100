#include "spanstep/loss_scaler.h"

#include <algorithm>

#include "engine/options.h"
#include "exec/float_mode.h"

namespace spanstep {

using namespace internal;

void LossScaler::update(bool applied) {
  constexpr Range kScales = between(0x1p-24, 0x1p48);
  const FloatMode mode;
  check("loss scaler", fields_of(*this).append({{"scale", &scale, kScales},
                                                {"good_steps", &good_steps, between(0, 0x1p62)}}));
  if (applied && ++good_steps < growth_interval) return;
  scale = std::clamp(scale * (applied ? growth_factor : backoff_factor), kScales.low, kScales.high);
  good_steps = 0;
}

}  // namespace spanstep
