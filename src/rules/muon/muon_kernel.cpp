#include "rules/muon/muon_kernel.h"

#include "simd/cursor.h"
#include "simd/narrow_walk.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

/// The lines of a block can be too short for the CPU's own prefetcher to follow.
SPANSTEP_INLINE std::int64_t lines_ahead(const Block& block) { return 1 + 512 / block.length; }

/// m <- ema(m, g), work = ema(m, g). Moves 12 bytes a value.
double load_momentum(const Block& block) {
  SPANSTEP_ASSERT(block.gradient.step == 1 && block.work.stride >= block.length);
  if (block.narrow_count > 0) {
    double sum = 0;
    walk_narrow(block, false, [&](const Block& strip) { sum += load_momentum(strip); });
    return sum;
  }
  const auto s = block.scalars->own<MuonScalars>();
  const std::int64_t ahead = lines_ahead(block);
  Wide squares;
  walk(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_inputs(ahead, 1);
    const V g = at.gradient();
    const V blend = at.average(at.advance(0, g, s.momentum), g, s.blend);
    const V x = s.round_bf16 ? round_bf16(blend) : blend;
    at.set_work(x);
    squares.add_square(Wide(x));
  });
  return squares.total();
}

/// Moves 8 bytes a value.
void apply_work(const Block& block, float scale) {
  SPANSTEP_ASSERT(block.target.step == 1 && block.work.stride >= block.length);
  const auto s = block.scalars->own<MuonScalars>();
  const std::int64_t ahead = lines_ahead(block);
  walk(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_weights(ahead, 0);
    const V scaled = hn::Mul(at.work(), splat(scale));
    const V u = s.round_bf16 ? round_bf16(scaled) : scaled;
    const V w = at.weights();
    V decay = at.decay(w);
    if (s.cautious) decay = hn::IfThenZeroElse(hn::Lt(hn::Mul(w, u), hn::Zero(kF)), decay);
    at.move(hn::MulAdd(u, at.splat(at.descent.step), decay), w);
  });
}

}  // namespace

const MuonKernels kMuonKernels = {load_momentum, apply_work};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
