#include "rules/adamw/adamw_kernel.h"

#include "simd/double_cursor.h"
#include "simd/narrow_walk.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// m <- ema(m, g), v <- ema(v, g^2), u = m / (sqrt(v) + eps). Moves 28 bytes a value, or 16
/// with moments of 8 bits.
void adamw_kernel(const Block& block) {
  if (block.narrow_count > 0) return walk_narrow(block, true, adamw_kernel);
  const auto s = block.scalars->own<AdamWScalars>();
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(2);
    const auto w = at.weights();
    const auto g = hn::MulAdd(w, at.splat(s.coupled_decay), at.gradient());
    auto m = at.advance(0, g, s.first);
    auto v = at.advance(1, hn::Mul(g, g), s.second);
    if (s.nesterov) [[unlikely]]
      m = at.average(m, g, s.ahead);
    if (s.amsgrad) [[unlikely]] {
      v = hn::Max(v, at.moment(2));
      at.set_moment(2, v);
    }
    at.apply(over_root(at, m, v, s.eps), w);
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
