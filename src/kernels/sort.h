#pragma once

#include "kernels/lut_kernels.h"

namespace spanstep::kernels::SPANSTEP_ISA {

void sort(const float* values, std::int64_t count, float* sorted, const SortScratch& scratch);

}  // namespace spanstep::kernels::SPANSTEP_ISA
