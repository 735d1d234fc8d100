// One codebook, fitted to one run of values.
#pragma once

#include "kernels/lut_kernels.h"
#include "runtime/memory.h"
#include "spanstep/lut.h"

namespace spanstep {

/// Positions within a fit are 32-bit.
inline constexpr std::int64_t kMaxFitValues = std::int64_t{1} << 30;

/// A worker's arrays for fits of up to `count` values.
struct FitScratch {
  FitScratch(Carver& carver, std::int64_t count);

  float* values;  ///< The caller's input.
  std::uint8_t* codes;
  float* sorted;
  double* sums;
  kernels::SortScratch sort;
};

/// Fits 2^bits `levels` to the first `count` of `scratch.values`, and fills `scratch.codes`.
void fit_and_encode(const LutOptions& options, const kernels::LutKernels& kernels,
                    const FitScratch& scratch, std::int64_t count, float* levels);

}  // namespace spanstep
