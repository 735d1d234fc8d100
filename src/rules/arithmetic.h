#pragma once

#include <array>

namespace spanstep::internal {

/// By `Arithmetic`, which several rules and recipes have as an option.
inline constexpr std::array<const char*, 4> kArithmeticNames = {"f32", "bf16", "i16", "auto"};

/// For those that multiply no matrices.
inline constexpr std::array<const char*, 2> kFloatArithmeticNames = {"f32", "bf16"};

}  // namespace spanstep::internal
