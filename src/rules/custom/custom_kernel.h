#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

/// Dense float32 copies of part of a line.
struct CustomArrays {
  static constexpr std::int64_t kValues = 512;

  alignas(64) float gradient[kValues];
  float weights[kValues];
  float direction[kValues];
  float state[kMaxState][kValues];
};

struct CustomScalars {
  void (*call)(const CustomScalars& self, CustomArrays& arrays, std::int64_t count);
  const void* parts;
  int state_count;
  std::int64_t step;
  double lr;
};

SPANSTEP_KERNEL(BlockKernel, custom_kernel)

}  // namespace spanstep::internal::kernels
