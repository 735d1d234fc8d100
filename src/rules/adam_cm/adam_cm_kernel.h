#pragma once

#include "rules/adamw/adamw_kernel.h"

namespace spanstep::internal::kernels {

struct AdamCmScalars : AdamScalars {
  bool round_bf16;
};

SPANSTEP_KERNEL(BlockKernel, adam_cm_kernel)

}  // namespace spanstep::internal::kernels
