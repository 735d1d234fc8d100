#pragma once

#include "rules/adamw/adamw_kernel.h"
#include "simd/rows.h"

namespace spanstep::internal::kernels {

struct RowBlendScalars : AdamScalars {
  float blend;
  /// As a float's bits, but with an exponent field that goes below zero instead of underflowing.
  std::int32_t eps_squared_bits;
};

SPANSTEP_KERNEL(RowKernel, row_blend_adamw_kernel)

}  // namespace spanstep::internal::kernels
