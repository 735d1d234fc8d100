#pragma once

#include "kernels/memory_kernels.h"
#include "runtime/fail.h"
#include "runtime/team.h"
#include "spanstep/view.h"

namespace spanstep {

/// Throws, naming the index of the first one, if a value is NaN, infinite or not below `limit` in
/// size.
void check_finite(const ConstView& values, const Subject& subject, const Team& team,
                  const kernels::MemoryKernels& memory, double limit = 0x1p128);

}  // namespace spanstep
