#include "rules/schedule_free_adamw/schedule_free_adamw_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// u = g / (sqrt(v) + eps) + decay y; z steps along it, and the weights y along it and toward z.
/// Moves 28 bytes a value.
void schedule_free_adamw_kernel(const Block& block) {
  const auto s = block.scalars->own<ScheduleFreeScalars>();
  const auto rates = *static_cast<const ScheduleFreeRates*>(block.carry);
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(1);
    char* place = at.state(1, at.precise_type());
    prefetch(place + at.index * size_of(at.precise_type()) + kBytesAhead);
    const auto g = at.gradient();
    const auto y = at.weights();
    const auto z = at.read(place, at.precise_type());
    const auto u =
        at.average(over_root(at, g, at.advance(0, hn::Mul(g, g), s.second), s.eps), y, s.terms);
    at.write(place, at.precise_type(), hn::MulAdd(u, at.splat(rates.of_z), z));
    at.move(hn::MulAdd(u, at.splat(rates.of_y), hn::Mul(hn::Sub(z, y), at.splat(rates.toward_z))),
            y);
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
