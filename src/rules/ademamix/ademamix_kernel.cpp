#include "rules/ademamix/ademamix_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// Adam's averages, s <- ema(s, g), u = (m + share s) / (sqrt(v) + eps). Moves 36 bytes a value.
void ademamix_kernel(const Block& block) {
  const auto s = block.scalars->own<AdemamixScalars>();
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(3);
    const auto g = at.gradient();
    const auto m = at.advance(0, g, s.first);
    const auto v = at.advance(1, hn::Mul(g, g), s.second);
    at.apply(
        over_root(at, hn::MulAdd(at.advance(2, g, s.slow), at.splat(s.slow_share), m), v, s.eps));
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
