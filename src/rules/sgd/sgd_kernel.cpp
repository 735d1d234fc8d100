#include "rules/sgd/sgd_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// b <- momentum b + (1 - dampening) g; u = b, or g + momentum b. Moves 20 bytes a value, or 12
/// with no momentum.
void sgd_kernel(const Block& block) {
  const auto s = block.scalars->own<SgdScalars>();
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(s.has_momentum ? 1 : 0);
    const auto w = at.weights();
    const auto g = hn::MulAdd(w, at.splat(s.coupled_decay), at.gradient());
    at.apply(s.has_momentum ? at.average(at.advance(0, g, s.momentum), g, s.direction) : g, w);
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
