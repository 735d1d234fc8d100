#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

/// What every variant of Adam has.
struct AdamScalars {
  Average first;
  Average second;
  Scalar eps;
  Scalar coupled_decay;
};

struct AdamWScalars : AdamScalars {
  Average ahead;  ///< Of the first moment and the gradient, with `nesterov`.
  bool nesterov;
  bool amsgrad;
};

SPANSTEP_KERNEL(BlockKernel, adamw_kernel)

}  // namespace spanstep::internal::kernels
