#include "rules/rmsprop/rmsprop_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// v <- ema(v, g^2), less the squared mean if centered; u = b <- momentum b + g / (sqrt(v) + eps).
/// Moves 20 bytes a value, and 8 for each of those two options.
void rmsprop_kernel(const Block& block) {
  const auto s = block.scalars->own<RmsPropScalars>();
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.expect_more(1);
    const auto w = at.weights();
    const auto g = hn::MulAdd(w, at.splat(s.coupled_decay), at.gradient());
    auto v = at.advance(0, hn::Mul(g, g), s.mean);
    if (s.is_centered) {
      const auto mean = at.advance(1, g, s.mean);
      v = hn::Max(hn::NegMulAdd(mean, mean, v), at.splat(0));
    }
    const auto u = over_root(at, g, v, s.eps);
    at.apply(s.has_momentum ? at.advance(2, u, s.momentum) : u, w);
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
