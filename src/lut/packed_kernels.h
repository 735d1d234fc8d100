#pragma once

#include "lut/page_kernels.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

void pack(const std::uint8_t* codes, std::int64_t count, int bits, std::uint32_t* words);
void expand(const Coded& coded, float* out, std::int64_t out_stride);
void mix(const Coded& coded, const Factors& weights, std::int64_t count, float* out,
         std::int64_t out_stride);
void score(const Coded& coded, const Factors& queries, std::int64_t count, float* out,
           std::int64_t out_stride);

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
