#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

struct RmsPropScalars {
  Average mean;
  Average momentum;
  Scalar least_variance;  ///< As a share of the mean square. Below it, the variance is rounding.
  Scalar inner_eps;       ///< Under the root.
  Scalar eps;
  Scalar coupled_decay;
  bool is_centered;
  bool has_momentum;
};

SPANSTEP_KERNEL(BlockKernel, rmsprop_kernel)

}  // namespace spanstep::internal::kernels
