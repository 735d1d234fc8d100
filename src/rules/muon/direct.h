// Muon's direct method: one rational function of the Gram matrix, in place of an iteration.
#pragma once

#include "rules/muon/matrix_rule.h"

namespace spanstep::internal {

/// In the units of `Threads::run`, for one piece of [1, rows, columns].
std::int64_t direct_cost(const Orthogonalization& method, const Extents& piece);

/// Gives `task` and `shareable`.
RuleScratch direct_scratch(const Orthogonalization& method, const Extents& piece);

/// The whole step of one piece, for either runner of runners.h.
template <class Runner>
void solve_piece(const Orthogonalization& method, const BoundParam& param, std::int64_t index,
                 std::byte* memory, const Runner& runner);

}  // namespace spanstep::internal
