// Byte counts are per value, for float32 operands, reads and writes together.
#include "rules/rule_kernels.h"

#include "simd/row_walk.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

/// m <- ema(m, g), v <- ema(v, g^2), u = m / (sqrt(v) + eps). 28 bytes.
void adamw(const Block& block, const Coefficients& c) {
  walk(block, c, [](const auto& at) SPANSTEP_LAMBDA {
    at.expect_more(true);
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

/// How many elements ahead slots are prefetched: they are more streams than the CPU follows.
constexpr std::int64_t kAhead = 192;

/// The sums of both moments over the slots, in slot order.
template <class At>
SPANSTEP_INLINE Moments sum_slots(const At& at, const Slots& slots) {
  const auto* firsts = static_cast<const std::uint16_t*>(slots.first);
  const auto* seconds = static_cast<const std::uint16_t*>(slots.second);
  Moments sums = {hn::Zero(kF), hn::Zero(kF)};
  for (std::int64_t slot = 0; slot < slots.filled;
       ++slot, firsts += slots.pitch, seconds += slots.pitch) {
    prefetch(firsts + at.index + kAhead);
    prefetch(seconds + at.index + kAhead);
    sums = {hn::Add(sums.first, at.read(firsts, DType::bf16)),
            hn::Add(sums.second, at.read(seconds, DType::bf16))};
    if (at.c.round_bf16) sums = {round_bf16(sums.first), round_bf16(sums.second)};
  }
  return sums;
}

/// Adam's averages, offered to the buffer; u = M / (sqrt(V) + eps) on the buffer's sums.
/// 28 bytes, and 4 for each slot.
void adam_cm(const Block& block, const Coefficients& c) {
  const Types types = types_of(block);
  Slots slots = block.slots;
  Line line(block, c, 0);
  for (std::int64_t left = block.lines; left > 0; --left, line.advance(1)) {
    auto* firsts = static_cast<std::uint16_t*>(slots.first);
    auto* seconds = static_cast<std::uint16_t*>(slots.second);
    walk(types, line, 0, block.length, [&](const auto& at) SPANSTEP_LAMBDA {
      at.expect_more(true);
      const V g = at.gradient();
      const Moments next = at.c.round_bf16 ? advance_moments_bf16(at, g) : advance_moments(at, g);
      if (slots.written >= 0) {
        at.write(firsts + slots.written * slots.pitch, DType::bf16, next.first);
        at.write(seconds + slots.written * slots.pitch, DType::bf16, next.second);
      }
      const Moments sums = sum_slots(at, slots);
      const V root = hn::Sqrt(sums.second);
      const V eps = splat(at.c.eps);
      const V below = at.c.round_bf16 ? round_bf16(hn::Add(round_bf16(root), round_bf16(eps)))
                                      : hn::Add(root, eps);
      // The decay joins the step: at this rule's small rates, 1 - lr * weight_decay rounds to 1.
      const V w = at.weights();
      const V step = ratio(hn::Mul(sums.first, splat(at.c.step)), below);
      at.set_result(hn::Add(at.undecayed(w), hn::MulAdd(w, splat(at.c.weight_loss), step)));
    });
    slots.first = firsts + block.first.stride;
    slots.second = seconds + block.first.stride;
  }
}

/// m <- ema(m, g), a = m + the buffer's mean, v <- ema(v, a^2), u = a / (sqrt(v) + eps); then m is
/// offered to the buffer. 28 bytes, and 4 for each slot.
void critical_momenta(const Block& block, const Coefficients& c) {
  const Slots slots = block.slots;
  const std::int64_t pitch = slots.pitch * size_of(block.first.dtype);
  const V share = splat(1 / static_cast<float>(most<std::int64_t>(slots.filled_before, 1)));
  char* buffer = static_cast<char*>(slots.first);
  Line line(block, c, 0);
  for (std::int64_t left = block.lines; left > 0;
       --left, line.advance(1), buffer += line.first.pitch) {
    walk(types_of(block), line, 0, block.length, [&](const auto& at) SPANSTEP_LAMBDA {
      V sum = hn::Zero(kF);
      for (std::int64_t slot = 0; slot < slots.filled_before; ++slot) {
        prefetch(buffer + slot * pitch + (at.index + kAhead) * size_of(at.state_type()));
        sum = hn::Add(sum, at.read(buffer + slot * pitch, at.state_type()));
      }
      const V m = average(at.first(), at.gradient(), at.c.first);
      const V a = hn::MulAdd(sum, share, m);
      // `a` can be twice the largest gradient that the guard lets through.
      const V v = average(at.second(), hn::Min(hn::Mul(a, a), splat(3e38F)), at.c.second);
      at.set_moments(m, v);
      if (slots.written >= 0) at.write(buffer + slots.written * pitch, at.state_type(), m);
      at.apply(adam_direction(at, a, v));
    });
  }
}

/// The length below which a row counts as zero and is not scaled up any further.
constexpr double kLeastRowNorm = 1e-12;

/// m <- ema(m, g), x = ema(m, g), u = x / |x| * max(1, sqrt(rows / columns)) for each row. 20
/// bytes.
struct Rmnp {
  static constexpr bool kSecondMoment = false;

  struct Sums {
    template <class Visit>
    SPANSTEP_INLINE void visit(Visit with) const {
      with(0, blend.lanes());
    }

    Squares blend;
  };

  template <class At>
  SPANSTEP_INLINE static V measure(const At& at, Sums& sums) {
    const V g = at.gradient();
    const V m = average(at.first(), g, at.c.first);
    at.set_first(m);
    const V x = average(m, g, at.c.second);
    sums.blend.add(x);
    return x;
  }

  template <class At>
  SPANSTEP_INLINE static V direction(const At& at) {
    return average(at.first(), at.gradient(), at.c.second);
  }

  static RowFactors factors(const RowSums& sums, const Rows& shape, const Coefficients& /*c*/) {
    const double aspect = static_cast<double>(shape.rows) / static_cast<double>(shape.columns);
    const double scale = __builtin_sqrt(most(aspect, 1.0));
    return {static_cast<float>(scale / most(Squares::root(sums.values[0]), kLeastRowNorm))};
  }

  template <class At>
  SPANSTEP_INLINE static void apply(const At& at, V x, V inverse_norm, V /*unused*/) {
    at.apply(hn::Mul(x, inverse_norm));
  }
};

/// log2 of the positive float with these bits, whose exponent field may reach below zero. The
/// polynomial is a minimax fit, within 2.2e-6, and is arranged for a short chain of operations.
SPANSTEP_INLINE V approximate_log2(VI bits) {
  const VI exponent = hn::ShiftRight<23>(hn::Sub(bits, hn::Set(kI, 0x3F3504F3)));  // sqrt(1/2)
  const V f = hn::Sub(hn::BitCast(kF, hn::Sub(bits, hn::ShiftLeft<23>(exponent))), splat(1));
  const V square = hn::Mul(f, f);
  const V low = hn::MulAdd(f, splat(1.44271348F), hn::ConvertTo(kF, exponent));
  const V middle = hn::MulAdd(f, splat(0.479348008F), splat(-0.721131856F));
  const V high = hn::MulAdd(square, splat(-0.206591743F),
                            hn::MulAdd(f, splat(0.322154927F), splat(-0.367490014F)));
  return hn::MulAdd(hn::MulAdd(high, square, middle), square, low);
}

/// Adam's direction d, then for each row u = (1 - k) d + k |d| m / |m|, where
/// k = blend / (1 + the standard deviation of log v). 28 bytes.
struct RowBlend {
  static constexpr bool kSecondMoment = true;
  enum Sum { kDirection, kMoment, kLog, kLogSquared };

  struct Sums {
    template <class Visit>
    SPANSTEP_INLINE void visit(Visit with) const {
      with(kDirection, direction.lanes());
      with(kMoment, moment.lanes());
      with(kLog, log);
      with(kLogSquared, log_squared);
    }

    Squares direction;
    Squares moment;
    Wide log;
    Wide log_squared;
  };

  template <class At>
  SPANSTEP_INLINE static V measure(const At& at, Sums& sums) {
    const auto [m, v] = advance_moments(at, at.gradient());
    const VI bits = hn::BitCast(kI, v);
    const VI floor = hn::Set(kI, at.c.eps_squared_bits);
    const VI floored = hn::IfThenElse(hn::Eq(bits, hn::Zero(kI)), floor, hn::Max(bits, floor));
    const Wide log(at.live(approximate_log2(floored)));
    const V d = adam_direction(at, m, v);
    sums.direction.add(d);
    sums.moment.add(m);
    sums.log.add(log);
    sums.log_squared.add_square(log);
    return d;
  }

  template <class At>
  SPANSTEP_INLINE static V direction(const At& at) {
    return adam_direction(at, at.first(), at.second());
  }

  static RowFactors factors(const RowSums& sums, const Rows& shape, const Coefficients& c) {
    constexpr double kLogOfTwo = 0.6931471805599453;
    const double share = 1 / static_cast<double>(shape.columns);
    const double mean = sums.values[kLog] * share;
    const double variance = most(sums.values[kLogSquared] * share - mean * mean, 0.0);
    const double k = c.blend / (1 + kLogOfTwo * __builtin_sqrt(variance));
    const double lengths = Squares::root(sums.values[kDirection]) /
                           most(Squares::root(sums.values[kMoment]), kLeastRowNorm);
    return {static_cast<float>(1 - k), static_cast<float>(k * lengths)};
  }

  template <class At>
  SPANSTEP_INLINE static void apply(const At& at, V d, V of_direction, V of_moment) {
    at.apply(hn::MulAdd(d, of_direction, hn::Mul(at.first(), of_moment)));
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
    const V scaled = hn::Mul(at.work(), splat(scale));
    const V u = at.c.round_bf16 ? round_bf16(scaled) : scaled;
    const V w = at.weights();
    V base = at.decayed(w);
    if (at.c.cautious)
      base = hn::IfThenElse(hn::Lt(hn::Mul(w, u), hn::Zero(kF)), at.undecayed(w), base);
    at.set_result(hn::MulAdd(u, splat(at.c.step), base));
  });
}

}  // namespace

const RuleKernels kRuleKernels = {
    adamw,         adam_cm,    critical_momenta, walk_rows<Rmnp>, walk_rows<RowBlend>,
    load_momentum, apply_work,
};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
