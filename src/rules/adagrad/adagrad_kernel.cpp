#include "rules/adagrad/adagrad_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// s <- s + g^2, u = g / (sqrt(s) + eps). Moves 20 bytes a value.
void adagrad_kernel(const Block& block) {
  const auto s = block.scalars->own<AdagradScalars>();
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(1);
    const auto w = at.weights();
    const auto g = hn::MulAdd(w, at.splat(s.coupled_decay), at.gradient());
    const auto sum = hn::Min(hn::MulAdd(g, g, hn::Max(at.moment(0), at.splat(s.least_sum))),
                             at.splat(kLargestSquare));
    at.set_moment(0, sum);
    at.apply(over_root(at, g, sum, s.eps), w);
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
