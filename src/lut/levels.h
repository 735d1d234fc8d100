// The ways to choose a codebook's levels from sorted values.
#pragma once

#include <cstdint>
#include <span>

#include "base/memory.h"

namespace spanstep::internal {

/// NumPy's linear quantiles, with its float32 roundings.
void quantile_levels(std::span<const float> sorted, std::span<float> levels);

/// If there are no more distinct values than levels, takes those and returns true.
bool distinct_levels(std::span<const float> sorted, std::span<float> levels);

/// Spaced by the cube root of the density, which is optimal for many levels (Panter and Dite).
void density_levels(std::span<const float> sorted, std::span<float> levels);

struct OptimalScratch {
  OptimalScratch(Arena& arena, std::int64_t count, std::int64_t levels);

  double* sums;
  double* squares;
  std::array<double*, 2> costs;
  std::uint32_t* starts;  ///< [levels, count + 1]
};

/// Exact k-means in one dimension, for more distinct values than levels.
void optimal_levels(std::span<const float> sorted, std::span<float> levels,
                    const OptimalScratch& scratch);

}  // namespace spanstep::internal
