// The options that choose how Muon orthogonalizes. The rule and its recipe share them.
#pragma once

#include <array>

#include "base/fields.h"
#include "spanstep/rules.h"

namespace spanstep::internal {

/// By `MuonMethod` and by `NsNormalization`.
inline constexpr std::array kMethodNames = {"newton_schulz", "direct"};
inline constexpr std::array kNormalizationNames = {"frobenius", "schatten4"};

inline constexpr Range kPoleCounts = between(1, 2);

/// Throws for an option that the method would ignore, or under which it would not converge.
void check_method(const Muon& rule);

}  // namespace spanstep::internal
