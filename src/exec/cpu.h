#pragma once

#include <array>

#include "spanstep/runtime.h"

namespace spanstep::internal {

inline constexpr std::array<const char*, 5> kIsaNames = {"auto", "baseline", "avx2", "avx512",
                                                         "neon"};

/// Replaces `automatic` by the best instruction set, and throws for one that cannot run here.
Isa resolve(Isa isa);

/// Whether AVX-512 comes with its instruction that multiplies and adds integers in one.
bool has_vnni();

}  // namespace spanstep::internal
