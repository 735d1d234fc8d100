#pragma once

#include "base/fail.h"
#include "exec/threads.h"
#include "simd/memory_kernels.h"
#include "spanstep/view.h"

namespace spanstep::internal {

/// Throws, naming the index of the first one, if a value is NaN, infinite or not below `limit` in
/// size.
void check_finite(const ConstView& values, const Subject& subject, const Threads& team,
                  const kernels::MemoryKernels& memory, double limit = 0x1p128);

}  // namespace spanstep::internal
