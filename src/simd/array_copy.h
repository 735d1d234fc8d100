// Copies between arrays of any rank. For callers of kernels, not for kernel files.
#pragma once

#include "exec/operand.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

/// If the operand is a copy, fills it from the caller's array, or writes it back to that.
void exchange_copy(const Operand& operand, const Folding& folding, Direction direction, Isa isa);

}  // namespace spanstep::internal
