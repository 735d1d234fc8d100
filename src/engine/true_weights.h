// A parameter's true weights: the caller's, with the digits that a master copy adds to them.
#pragma once

#include "engine/bound_param.h"
#include "exec/views.h"

namespace spanstep::internal {

/// A master that does not round to its weight is new, or the host has overwritten the weight.
/// `Cursor::weights` is the same for vectors.
inline double true_weight(double stored, DType dtype, float master) {
  return rounded(master, dtype) == stored ? master : stored;
}

/// Gives a block of each tensor in `param.starting` the true weights; the average only if that
/// block is zeros, as the host may have filled it. The block's corner is `at`.
void start_from_weights(const BoundParam& param, const Extents& at, const kernels::Block& block,
                        Isa isa);

/// Turns a block of weights that hold the rule's own average back into those that it steps.
void undo_average(const BoundParam& param, const Extents& at, const kernels::Block& block);

/// By `DType`: a hash of some weights' values, each rounded to that type, in any order. So they are
/// known again in another layout, and after they have been converted.
using Fingerprints = std::array<std::uint64_t, kDTypeNames.size()>;

Fingerprints fingerprints_of(const ConstView& weights);
/// False for weights that are not bound.
bool has_fingerprint(const ConstView& weights, const Fingerprints& fingerprints);

}  // namespace spanstep::internal
