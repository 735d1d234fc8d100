#pragma once

#include "base/fail.h"
#include "exec/threads.h"
#include "simd/memory_kernels.h"
#include "spanstep/view.h"

namespace spanstep::internal {

inline constexpr double kAnyFinite = 0x1p128;

/// Throws, naming the index of the first one, if a value is NaN, infinite or not below `limit` in
/// size. `reason` follows the limit in the message.
void check_finite(const ConstView& values, const Subject& subject, const Threads& threads,
                  const kernels::MemoryKernels& memory, double limit = kAnyFinite,
                  const char* reason = "");

}  // namespace spanstep::internal
