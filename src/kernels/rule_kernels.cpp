// Byte counts are per value, for float32 operands, reads and writes together.
#include "kernels/rule_kernels.h"

#include "kernels/row_walk.h"

namespace spanstep::kernels::SPANSTEP_ISA {
namespace {

/// m <- ema(m, g), v <- ema(v, g^2), u = m / (sqrt(v) + eps). 28 bytes.
void adamw(const Block& block, const Coefficients& c) {
  walk(block, c, [](const auto& at) SPANSTEP_LAMBDA {
    const V w = at.weights();
    const V g = hn::MulAdd(w, splat(at.c.coupled_decay), at.gradient());
    const auto [m, v] = advance_moments(at, g);
    at.set_result(hn::MulAdd(adam_direction(at, m, v), splat(at.c.step), at.decayed(w)));
  });
}

/// Adam's averages with PyTorch's roundings for bf16 tensors.
template <class At>
SPANSTEP_INLINE Moments advance_moments_bf16(const At& at, V g) {
  const V m = round_bf16(hn::Mul(at.first(), splat(at.c.first.keep)));
  const V v = round_bf16(hn::Mul(at.second(), splat(at.c.second.keep)));
  const Moments next = {round_bf16(fused(splat(at.c.first.take), g, m)),
                        round_bf16(fused(hn::Mul(splat(at.c.second.take), g), g, v))};
  at.set_moments(next.first, next.second);
  return next;
}

/// sums[i] = the total of element i over the slots, in slot order.
void sum_slots(const std::uint16_t* first_slot, const Slots& slots, std::int64_t count, bool round,
               float* sums) {
  const std::int64_t whole = count - count % kLanes;
  for (std::int64_t i = 0; i < count; i += kLanes) store(hn::Zero(kF), sums + i);
  for (std::int64_t slot = 0; slot < slots.filled; ++slot) {
    const std::uint16_t* entry = first_slot + slot * slots.pitch;
    const auto add = [&](V x, std::int64_t i) SPANSTEP_LAMBDA {
      const V sum = hn::Add(load(sums + i), x);
      store(round ? round_bf16(sum) : sum, sums + i);
    };
    for (std::int64_t i = 0; i < whole; i += kLanes) add(load_bf16(entry + i), i);
    if (whole < count) add(load_first(DType::bf16, entry + whole, count - whole), whole);
  }
}

/// Adam's averages, offered to the buffer; u = M / (sqrt(V) + eps) on the buffer's sums.
/// 28 bytes, and 4 for each slot.
void adam_cm(const Block& block, const Coefficients& c) {
  // Slot by slot within a chunk: all slots at once are more streams than a cache has ways.
  constexpr std::int64_t kChunk = 1024;
  alignas(64) float first_sums[kChunk];
  alignas(64) float second_sums[kChunk];
  const Slots slots = block.slots;
  for (std::int64_t line = 0; line < block.lines; ++line) {
    auto* firsts = static_cast<std::uint16_t*>(slots.first) + line * block.first.stride;
    auto* seconds = static_cast<std::uint16_t*>(slots.second) + line * block.first.stride;
    for (std::int64_t start = 0; start < block.length; start += kChunk) {
      const std::int64_t end = least(block.length, start + kChunk);
      walk(block, c, line, start, end, [&](const auto& at) SPANSTEP_LAMBDA {
        const V g = at.gradient();
        const auto [m, v] = at.c.round_bf16 ? advance_moments_bf16(at, g) : advance_moments(at, g);
        if (slots.written < 0) return;
        at.write(firsts + slots.written * slots.pitch, DType::bf16, m);
        at.write(seconds + slots.written * slots.pitch, DType::bf16, v);
      });
      sum_slots(firsts + start, slots, end - start, c.round_bf16, first_sums);
      sum_slots(seconds + start, slots, end - start, c.round_bf16, second_sums);
      walk(block, c, line, start, end, [&](const auto& at) SPANSTEP_LAMBDA {
        const V root = hn::Sqrt(load(second_sums + at.index - start));
        const V eps = splat(at.c.eps);
        const V below = at.c.round_bf16 ? round_bf16(hn::Add(round_bf16(root), round_bf16(eps)))
                                        : hn::Add(root, eps);
        const V above = hn::Mul(load(first_sums + at.index - start), splat(at.c.step));
        at.set_result(hn::Add(at.decayed(at.weights()), ratio(above, below)));
      });
    }
  }
}

/// The length below which a row counts as zero and is not scaled up any further.
constexpr double kLeastRowNorm = 1e-12;

/// m <- ema(m, g), x = ema(m, g), u = x / |x| * max(1, sqrt(rows / columns)) for each row. 20
/// bytes.
struct Rmnp {
  static constexpr int kSums = 1;

  template <class At>
  SPANSTEP_INLINE static void measure(const At& at, Wide* sums) {
    const V g = at.gradient();
    const V m = average(at.first(), g, at.c.first);
    at.set_first(m);
    sums[0].add_square(Wide(average(m, g, at.c.second)));
  }

  static RowFactors factors(const RowSums& sums, const Rows& shape, const Coefficients& /*c*/) {
    const double aspect = static_cast<double>(shape.rows) / static_cast<double>(shape.columns);
    const double scale = __builtin_sqrt(most(aspect, 1.0));
    return {static_cast<float>(scale / most(__builtin_sqrt(sums.values[0]), kLeastRowNorm))};
  }

  template <class At>
  SPANSTEP_INLINE static void apply(const At& at, V inverse_norm, V /*unused*/) {
    at.apply(hn::Mul(average(at.first(), at.gradient(), at.c.second), inverse_norm));
  }
};

/// For normal, positive x. The polynomial is a minimax fit, within 2.2e-6 of log2.
SPANSTEP_INLINE V approximate_log2(V x) {
  const VI bits = hn::BitCast(kI, x);
  const VI exponent = hn::ShiftRight<23>(hn::Sub(bits, hn::Set(kI, 0x3F3504F3)));  // sqrt(1/2)
  const V f = hn::Sub(hn::BitCast(kF, hn::Sub(bits, hn::ShiftLeft<23>(exponent))), splat(1));
  V p = hn::MulAdd(splat(-0.206591743F), f, splat(0.322154927F));
  p = hn::MulAdd(p, f, splat(-0.367490014F));
  p = hn::MulAdd(p, f, splat(0.479348008F));
  p = hn::MulAdd(p, f, splat(-0.721131856F));
  p = hn::MulAdd(p, f, splat(1.44271348F));
  return hn::MulAdd(p, f, hn::ConvertTo(kF, exponent));
}

/// Adam's direction d, then for each row u = (1 - k) d + k |d| m / |m|, where
/// k = blend / (1 + the standard deviation of log v). 28 bytes.
struct RowBlend {
  enum Sum { kDirection, kMoment, kLog, kLogSquared, kSums };

  template <class At>
  SPANSTEP_INLINE static void measure(const At& at, Wide* sums) {
    const auto [m, v] = advance_moments(at, at.gradient());
    // The log of the root, because eps^2 may underflow where eps does not.
    const V floored = hn::Max(hn::Sqrt(v), splat(most(at.c.eps, 0x1p-126F)));
    const Wide log(at.live(approximate_log2(floored)));
    sums[kDirection].add_square(Wide(adam_direction(at, m, v)));
    sums[kMoment].add_square(Wide(m));
    sums[kLog].add(log);
    sums[kLogSquared].add_square(log);
  }

  static RowFactors factors(const RowSums& sums, const Rows& shape, const Coefficients& c) {
    constexpr double kLogOfFour = 1.3862943611198906;  // From log2(sqrt(v)) to log(v).
    const double share = 1 / static_cast<double>(shape.columns);
    const double mean = sums.values[kLog] * share;
    const double variance = most(sums.values[kLogSquared] * share - mean * mean, 0.0);
    const double k = c.blend / (1 + kLogOfFour * __builtin_sqrt(variance));
    const double lengths = __builtin_sqrt(sums.values[kDirection]) /
                           most(__builtin_sqrt(sums.values[kMoment]), kLeastRowNorm);
    return {static_cast<float>(1 - k), static_cast<float>(k * lengths)};
  }

  template <class At>
  SPANSTEP_INLINE static void apply(const At& at, V of_direction, V of_moment) {
    const V m = at.first();
    at.apply(hn::MulAdd(adam_direction(at, m, at.second()), of_direction, hn::Mul(m, of_moment)));
  }
};

/// m <- ema(m, g), work = ema(m, g). 12 bytes.
double load_momentum(const Block& block, const Coefficients& c) {
  Wide squares;
  walk(block, c, [&](const auto& at) SPANSTEP_LAMBDA {
    const V g = at.gradient();
    const V m = average(at.first(), g, at.c.first);
    at.set_first(m);
    const V blend = average(m, g, at.c.second);
    const V x = at.c.round_bf16 ? round_bf16(blend) : blend;
    at.set_work(x);
    squares.add_square(Wide(x));
  });
  return squares.total();
}

/// u = scale * work. 8 bytes.
void apply_work(const Block& block, const Coefficients& c, float scale) {
  walk(block, c, [&](const auto& at) SPANSTEP_LAMBDA {
    const V u = hn::Mul(at.work(), splat(scale));
    at.apply(at.c.round_bf16 ? round_bf16(u) : u);
  });
}

}  // namespace

const RuleKernels kRuleKernels = {
    adamw, adam_cm, walk_rows<Rmnp>, walk_rows<RowBlend>, load_momentum, apply_work,
};

}  // namespace spanstep::kernels::SPANSTEP_ISA
