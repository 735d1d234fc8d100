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
  // Batches that are bad at any scale drive it down, and where it is far below 1 gradients vanish
  // in f16 with no refusal to tell of it. So it stops at a floor, and climbs back the sooner the
  // lower it is.
  constexpr double kFloor = 0x1p-14;
  const double interval = static_cast<double>(growth_interval) * std::min(scale, 1.0);
  if (applied && static_cast<double>(++good_steps) < interval) return;
  scale = applied ? std::min(scale * growth_factor, kScales.high)
                  : std::max(scale * backoff_factor, std::min(scale, kFloor));
  good_steps = 0;
}

}  // namespace spanstep
