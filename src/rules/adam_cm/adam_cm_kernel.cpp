#include "rules/adam_cm/adam_cm_kernel.h"

#include "rules/adam_cm/slot_plan.h"
#include "simd/cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

struct Moments {
  V first;
  V second;
};

/// Adam's averages, with PyTorch's roundings for bf16 tensors if those are wanted.
template <class At>
SPANSTEP_INLINE Moments advance_moments(const At& at, V g, const AdamCmScalars& s) {
  if (!s.round_bf16) return {at.advance(0, g, s.first), at.advance(1, hn::Mul(g, g), s.second)};
  const V m = round_bf16(hn::Mul(at.moment(0), at.splat(s.first.keep)));
  const V v = round_bf16(hn::Mul(at.moment(1), at.splat(s.second.keep)));
  const Moments next = {round_bf16(fused(at.splat(s.first.take), g, m)),
                        round_bf16(fused(hn::Mul(at.splat(s.second.take), g), g, v))};
  at.set_moment(0, next.first);
  at.set_moment(1, next.second);
  return next;
}

}  // namespace

/// Adam's averages, offered to the buffer; u = M / (sqrt(V) + eps) on the buffer's sums. Moves 28
/// bytes a value, and 4 for each slot.
void adam_cm_kernel(const Block& block) {
  const auto s = block.scalars->own<AdamCmScalars>();
  const SlotPlan plan = *static_cast<const SlotPlan*>(block.carry);
  SPANSTEP_ASSERT(plan.written < plan.filled && plan.filled_before <= plan.filled);
  walk(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_ahead(2);
    const Moments next = advance_moments(at, at.gradient(), s);
    auto* firsts = reinterpret_cast<std::uint16_t*>(at.state(2, DType::bf16));
    auto* seconds = reinterpret_cast<std::uint16_t*>(at.state(3, DType::bf16));
    if (plan.written >= 0) {
      at.write(firsts + plan.written * plan.pitch, DType::bf16, next.first);
      at.write(seconds + plan.written * plan.pitch, DType::bf16, next.second);
    }

    Moments sums = {hn::Zero(kF), hn::Zero(kF)};
    for (std::int64_t left = plan.filled; left > 0;
         --left, firsts += plan.pitch, seconds += plan.pitch) {
      prefetch(firsts + at.index + kSlotsAhead);
      prefetch(seconds + at.index + kSlotsAhead);
      sums = {hn::Add(sums.first, at.read(firsts, DType::bf16)),
              hn::Add(sums.second, at.read(seconds, DType::bf16))};
      if (s.round_bf16) sums = {round_bf16(sums.first), round_bf16(sums.second)};
    }

    const V root = hn::Sqrt(sums.second);
    const V eps = at.splat(s.eps);
    const V below =
        s.round_bf16 ? round_bf16(hn::Add(round_bf16(root), round_bf16(eps))) : hn::Add(root, eps);
    const V w = at.weights();
    const V step = ratio(hn::Mul(sums.first, at.splat(at.descent.step)), below);
    at.move(hn::MulAdd(w, at.splat(at.descent.decay), step), w);
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
