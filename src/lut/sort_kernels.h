#pragma once

#include "lut/lut_kernels.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

void sort(const float* values, std::int64_t count, float* sorted, const SortScratch& scratch);

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
