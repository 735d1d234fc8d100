#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

struct SgdScalars {
  Scalar coupled_decay;
  bool has_momentum;
  Average momentum;
  Average direction;  ///< Of the buffer and the gradient.
};

SPANSTEP_KERNEL(BlockKernel, sgd_kernel)

}  // namespace spanstep::internal::kernels
