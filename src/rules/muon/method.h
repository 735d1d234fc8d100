// The options that choose how Muon orthogonalizes. The rule and its recipe share them.
#pragma once

#include <array>

#include "base/fields.h"
#include "linalg/newton_schulz.h"

namespace spanstep::internal {

/// By `MuonMethod` and by `NsNormalization`.
inline constexpr std::array kMethodNames = {"newton_schulz", "direct", "auto"};
inline constexpr std::array kNormalizationNames = {"frobenius", "schatten4", "auto"};

inline constexpr Range kPoleCounts = between(1, 2);

/// Whether the options choose Newton-Schulz, by name or by one of its own options.
bool iterates(const Muon& rule);

/// With Jordan's values for the options that are left out.
Iteration iteration_of(const Muon& rule);

/// Throws for an option that the method would ignore, or under which it would not converge.
void check_method(const Muon& rule);

}  // namespace spanstep::internal
