// Learning-rate schedules. Each maps the number of steps already taken to a step's `lr_scale`:
// (step + 1) / warmup_steps during the warm-up, 1 at its end, `final_scale` from `total_steps` on.
#pragma once

#include <cstdint>

#include "spanstep/version.h"

namespace spanstep {

/// Falls along half a cosine wave after the warm-up.
struct SPANSTEP_API CosineSchedule {
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  double final_scale = 0;

  double operator()(std::int64_t step) const;
};

/// Falls along a line after the warm-up.
struct SPANSTEP_API LinearSchedule {
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  double final_scale = 0;

  double operator()(std::int64_t step) const;
};

/// Warm-up, stable, decay: stays at 1, then falls along a line over the last `decay_steps`.
struct SPANSTEP_API WsdSchedule {
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  std::int64_t decay_steps = 0;
  double final_scale = 0;

  double operator()(std::int64_t step) const;
};

/// Stays at 1 after the warm-up, for as long as the run lasts.
struct SPANSTEP_API ConstantSchedule {
  std::int64_t warmup_steps = 0;

  double operator()(std::int64_t step) const;
};

}  // namespace spanstep
