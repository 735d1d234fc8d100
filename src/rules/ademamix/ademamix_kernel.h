#pragma once

#include "rules/adamw/adamw_kernel.h"

namespace spanstep::internal::kernels {

struct AdemamixScalars : AdamScalars {
  Average slow;
  Scalar slow_share;
};

SPANSTEP_KERNEL(BlockKernel, ademamix_kernel)

}  // namespace spanstep::internal::kernels
