// Loops that do nothing but move memory or multiply, to find the machine's limits.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"

namespace spanstep::internal::kernels {

/// The memory probes walk four arrays, `pitch` floats apart, and prefetch `ahead` floats, if any.
struct Probes {
  /// Writes three of them back, as AdamW does: 28 bytes a value.
  void (*stream)(float* start, std::int64_t pitch, std::int64_t count, std::int64_t ahead);
  float (*read)(const float* start, std::int64_t pitch, std::int64_t count, std::int64_t ahead);
  /// Returns the FLOPs that it did.
  double (*multiply)(std::int64_t rounds, float* sink);
};

SPANSTEP_DISPATCH(Probes, probes)

}  // namespace spanstep::internal::kernels
