// Loops that do nothing but move memory or multiply, to find the machine's limits.
#pragma once

#include <cstdint>

#include "kernels/dispatch.h"

namespace spanstep::kernels {

/// Counts are multiples of 64. `ahead` is how many floats to prefetch ahead, or 0.
struct Probes {
  /// Reads four arrays and writes three of them back, as AdamW does: 28 bytes a value.
  void (*stream)(float* a, float* b, float* c, const float* d, std::int64_t count,
                 std::int64_t ahead);
  float (*read)(const float* a, std::int64_t count, std::int64_t ahead);
  /// Returns the FLOPs that it did.
  double (*multiply)(std::int64_t rounds, float* sink);
};

SPANSTEP_DISPATCH(Probes, probes)

}  // namespace spanstep::kernels
