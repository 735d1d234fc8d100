#pragma once

#include "base/fail.h"
#include "spanstep/state.h"

namespace spanstep::internal {

/// Throws unless `given` has the tensors of `needed`, in usable memory.
void check_state(const State& given, const State& needed, const ConstView& weights,
                 std::string_view name);

/// Throws if the view shares memory with the state, which is that of `owner`.
void check_apart(const ConstView& view, const State& state, const Subject& subject,
                 std::string_view owner);

/// Whether both have the same names, types and shapes.
bool same_tensors(const State& a, const State& b);

/// Null if there is no such tensor.
const View* find_tensor(const State& state, std::string_view name);

/// The first slot of a buffer, which has the shape of the weights.
View first_slot(const View& slots, const ConstView& weights);

}  // namespace spanstep::internal
