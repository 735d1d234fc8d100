#pragma once

#include <array>

#include "spanstep/runtime.h"

namespace spanstep::internal {

inline constexpr std::array<const char*, 5> kIsaNames = {"auto", "baseline", "avx2", "avx512",
                                                         "neon"};

/// Replaces `automatic` by the best instruction set, and throws for one that cannot run here.
Isa resolve(Isa isa);

/// Whether a resolved instruction set comes with its instructions that multiply small integers and
/// add them up: VNNI of the same width, or Arm's dot product.
bool has_dot_product(Isa isa);

}  // namespace spanstep::internal
