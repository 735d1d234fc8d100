// The polynomials of Muon's Newton-Schulz steps.
#pragma once

#include <array>
#include <span>

#include "linalg/newton_schulz.h"

namespace spanstep::internal {

/// By `NsPreset`.
inline constexpr std::array kNsPresetNames = {"jordan", "polar_express", "cubic5", "auto"};

/// The last one repeats.
std::span<const NsStep> polynomials_of(const NsCoefficients& coefficients);

/// Throws if the coefficients would blow the update up, or turn a part of it round.
void check_convergence(const Iteration& iteration);

}  // namespace spanstep::internal
