#include "rules/rmsprop/rmsprop_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// v <- ema(v, g^2), less the squared mean if centered; u = b <- momentum b + g / (sqrt(v) + eps).
/// Moves 20 bytes a value, and 8 for each of those two options.
void rmsprop_kernel(const Block& block) {
  const auto s = block.scalars->own<RmsPropScalars>();
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(1);
    const auto w = at.weights();
    const auto g = hn::MulAdd(w, at.splat(s.coupled_decay), at.gradient());
    const auto advance_precise = [&](int k, auto x) SPANSTEP_LAMBDA {
      char* place = at.state(k, at.precise_type());
      const auto next = at.average(at.read(place, at.precise_type()), x, s.mean);
      at.write(place, at.precise_type(), next);
      return next;
    };
    auto v = hn::Mul(g, g);
    if (s.is_centered) {
      const auto mean = advance_precise(1, g);
      v = advance_precise(0, v);
      v = hn::Max(hn::NegMulAdd(mean, mean, v), hn::Mul(v, at.splat(s.least_variance)));
    } else {
      v = at.advance(0, v, s.mean);
    }
    const auto u = over_root(at, g, hn::Add(v, at.splat(s.inner_eps)), s.eps);
    at.apply(s.has_momentum ? at.advance(2, u, s.momentum) : u, w);
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
