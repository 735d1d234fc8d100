#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

struct ScheduleFreeScalars {
  Average second;
  Scalar eps;
  Average terms;  ///< Of Adam's quotient and the weights, in the direction.
};

/// The parameter's carry: these depend on all its earlier rates.
struct ScheduleFreeRates {
  Scalar toward_z;
  Scalar of_y;
  Scalar of_z;
};

SPANSTEP_KERNEL(BlockKernel, schedule_free_adamw_kernel)

}  // namespace spanstep::internal::kernels
