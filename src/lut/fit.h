// One codebook, fitted to one run of values.
#pragma once

#include "lut/levels.h"
#include "lut/lut_kernels.h"
#include "spanstep/lut.h"

namespace spanstep::internal {

/// Positions within a fit are 32-bit.
inline constexpr std::int64_t kMaxFitValues = std::int64_t{1} << 30;

/// `optimal` keeps a position for each value and level.
inline constexpr std::int64_t kMaxOptimalCells = std::int64_t{1} << 28;

/// A worker's arrays for fits of up to `count` values.
struct FitScratch {
  FitScratch(Arena& arena, std::int64_t count, std::int64_t optimal_levels = 0);

  float* values;  ///< The caller's input.
  std::uint8_t* codes;
  float* sorted;
  double* sums;
  kernels::SortScratch sort;
  OptimalScratch optimal;
};

/// Fits 2^bits `levels` to the first `count` of `scratch.values`, and fills `scratch.codes` if
/// asked.
void fit_levels(const LutOptions& options, const kernels::LutKernels& kernels,
                const FitScratch& scratch, std::int64_t count, float* levels, bool encodes);

}  // namespace spanstep::internal
