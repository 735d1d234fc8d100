#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

struct LionScalars {
  Average blend;
  Average momentum;
};

SPANSTEP_KERNEL(BlockKernel, lion_kernel)

}  // namespace spanstep::internal::kernels
