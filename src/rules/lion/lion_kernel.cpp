#include "rules/lion/lion_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// u = sign(ema(m, g)), then m <- ema(m, g) at another rate. Moves 20 bytes a value.
void lion_kernel(const Block& block) {
  const auto s = block.scalars->own<LionScalars>();
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(1);
    const auto g = at.gradient();
    const auto m = at.moment(0);
    const auto blend = at.average(m, g, s.blend);
    at.set_moment(0, at.average(m, g, s.momentum));
    at.apply(hn::IfThenZeroElse(hn::Eq(blend, at.splat(0)), hn::CopySign(at.splat(1), blend)));
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
