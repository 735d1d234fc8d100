#pragma once

#include "rules/adamw/adamw_kernel.h"

namespace spanstep::internal::kernels {

/// Takes `AdamScalars`.
SPANSTEP_KERNEL(BlockKernel, critical_momenta_kernel)

}  // namespace spanstep::internal::kernels
