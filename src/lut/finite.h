#pragma once

#include "kernels/memory_kernels.h"
#include "runtime/fail.h"
#include "runtime/team.h"
#include "spanstep/view.h"

namespace spanstep {

/// Throws, naming the index of the first one, if a value is NaN or infinite.
void check_finite(const ConstView& values, const Subject& subject, const Team& team,
                  const kernels::MemoryKernels& memory);

}  // namespace spanstep
