// Checks on the memory that a host gives for one parameter.
#pragma once

#include "base/fail.h"
#include "spanstep/state.h"

namespace spanstep::internal {

/// The caller's memory for one parameter.
struct Binding {
  View weights = {};
  ConstView gradient = {};
  View output = {};
  bool is_sparse = false;  ///< The gradient has a row for each of `rows`.
  const std::int64_t* rows = nullptr;
};

/// Throws unless the gradient and the output, where there are any, suit the weights, and the
/// state lies apart from all three.
void check_binding(const Binding& binding, const State& state, std::string_view name);

/// The part of that which looks for shared memory alone.
void check_places(const Binding& binding, const State& state, std::string_view name);

/// Throws unless `given` has the tensors that the rule needs for these weights, in usable memory.
void check_state(const State& given, const Rule& rule, const ConstView& weights,
                 const Precision& precision, std::string_view name);

/// Throws if the view shares memory with the state, which is that of `owner`.
void check_apart(const ConstView& view, const State& state, const Subject& subject,
                 std::string_view owner);

/// Whether both have the same names, types and shapes.
bool same_tensors(const State& a, const State& b);

/// Such as "exp_avg f32[3, 4], exp_avg_sq f32[3, 4]".
std::string tensors_text(const State& state);

}  // namespace spanstep::internal
