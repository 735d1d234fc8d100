#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

struct AdagradScalars {
  Scalar least_sum;  ///< A floor, not a first value: under sparse gradients each row starts in its
                     ///< own time.
  Scalar eps;
  Scalar coupled_decay;
};

SPANSTEP_KERNEL(BlockKernel, adagrad_kernel)

}  // namespace spanstep::internal::kernels
