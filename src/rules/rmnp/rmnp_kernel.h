#pragma once

#include "simd/rows.h"

namespace spanstep::internal::kernels {

struct RmnpScalars {
  Average momentum;
  Average blend;
};

SPANSTEP_KERNEL(RowKernel, rmnp_kernel)

}  // namespace spanstep::internal::kernels
