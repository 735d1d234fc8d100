#include "rules/critical_momenta/critical_momenta_kernel.h"

#include "rules/adam_cm/slot_plan.h"
#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// m <- ema(m, g), a = m + the buffer's mean, v <- ema(v, a^2), u = a / (sqrt(v) + eps); then m is
/// offered to the buffer. Moves 28 bytes a value, and 4 for each slot.
void critical_momenta_kernel(const Block& block) {
  const auto s = block.scalars->own<AdamScalars>();
  const SlotPlan plan = *static_cast<const SlotPlan*>(block.carry);
  SPANSTEP_ASSERT(plan.written < plan.filled && plan.filled_before <= plan.filled);
  const std::int64_t pitch = plan.pitch * size_of(block.moment_type);
  const Scalar share = 1 / static_cast<double>(most<std::int64_t>(plan.filled_before, 1));
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    const DType dtype = at.moment_type();
    char* slots = at.state(2, dtype);
    auto sum = at.splat(0);
    for (std::int64_t slot = 0; slot < plan.filled_before; ++slot) {
      prefetch(slots + slot * pitch + (at.index + kSlotsAhead) * size_of(dtype));
      sum = hn::Add(sum, at.read(slots + slot * pitch, dtype));
    }
    const auto m = at.advance(0, at.gradient(), s.first);
    const auto a = hn::MulAdd(sum, at.splat(share), m);
    // `a` can be twice the largest gradient that the guard lets through.
    const auto v = at.advance(1, hn::Min(hn::Mul(a, a), at.splat(kLargestSquare)), s.second);
    if (plan.written >= 0) at.write(slots + plan.written * pitch, dtype, m);
    at.apply(over_root(at, a, v, s.eps));
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
