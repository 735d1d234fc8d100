// The stateless level: one step for one parameter, with all memory the caller's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "spanstep/runtime.h"
#include "spanstep/shard.h"
#include "spanstep/state.h"

namespace spanstep {

struct UpdateOptions {
  double lr_scale = 1;    ///< Multiplies the rule's `lr`.
  double grad_scale = 1;  ///< Multiplies the gradient as it is read.
  /// Reads the gradient first, and changes nothing if it would poison the state.
  bool check_finite = true;
  int threads = 0;  ///< 0 is one for each core that the process may use.
  Isa isa = Isa::automatic;
  Executor* executor = nullptr;  ///< Used in place of OpenMP and `threads`.
  Precision precision = {};      ///< The one that the state was made with.
  std::uint64_t seed = 0;        ///< Of stochastic rounding. Give each parameter its own.
  /// If given, receives the change (decay included) and the weights stay as they are. It may be
  /// the gradient's own view.
  View output = {};
  /// For a host's thread team that has no barrier: each of `parts` threads makes the same call
  /// with its own `part` and scratch, and does a share that depends on no other.
  int part = 0;
  int parts = 1;
  /// If given, the weights, gradient, output and state are this shard's, and get the values that
  /// they would as part of the whole.
  const Shard* shard = nullptr;
};

/// The scratch that `update` needs for any weights of this shape, under these options.
SPANSTEP_API std::size_t scratch_bytes(const Rule& rule, const ConstView& weights,
                                       const UpdateOptions& options = {});

/// Takes the parameter's step number `step`, counted from 1. Allocates nothing; `scratch` keeps
/// nothing between calls. Returns false if `check_finite` refused the gradient: the next call then
/// has the same `step`.
[[nodiscard]] SPANSTEP_API bool update(const Rule& rule, const View& weights,
                                       const ConstView& gradient, const State& state,
                                       std::span<std::byte> scratch, std::int64_t step,
                                       const UpdateOptions& options = {});

}  // namespace spanstep
