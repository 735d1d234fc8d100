// Walks a block vector by vector. A rule is written once against `Cursor`, which supplies types,
// tails, master weights and stochastic rounding.
#pragma once

#include "rules/rule_kernels.h"
#include "simd/convert.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// Loops are compiled for float32 throughout, for bf16 gradients and state with float32 weights,
/// and for any types.
enum class Types { plain, lean, mixed };

SPANSTEP_INLINE Types types_of(const Block& block) {
  if (block.weights.dtype != DType::f32 || block.target.dtype != DType::f32 ||
      block.gradient.dtype != block.first.dtype || block.changes != nullptr) {
    return Types::mixed;
  }
  return block.first.dtype == DType::f32 ? Types::plain : Types::lean;
}

/// One operand's place in a line.
struct Run {
  SPANSTEP_INLINE Run(const Lines& lines, std::int64_t line)
      : pitch(lines.stride * size_of(lines.dtype)),
        start(static_cast<char*>(lines.data) + line * pitch),
        dtype(lines.dtype) {}

  std::int64_t pitch;  ///< Bytes from line to line.
  char* start;
  DType dtype;
};

/// One line of a block. A local object, so that stores cannot alias it and it stays in registers.
struct Line {
  SPANSTEP_INLINE Line(const Block& block, const Coefficients& scalars, std::int64_t line)
      : gradient(block.gradient, line),
        first(block.first, line),
        second(block.second, line),
        weights(block.weights, line),
        target(block.target, line),
        master(block.master, line),
        work(block.work, line),
        changes(block.changes),
        c(scalars),
        weight_factor(block.writes_change ? scalars.weight_loss : scalars.weight_keep),
        weight_share(block.writes_change ? 0 : 1),
        noise_step(block.noise.step * kGolden),
        noise_stride(block.noise.stride * kGolden),
        noise_start(block.noise.index * kGolden + static_cast<std::uint32_t>(line) * noise_stride +
                    block.noise.key) {}

  SPANSTEP_INLINE void advance(std::int64_t lines) {
    gradient.start += lines * gradient.pitch;
    first.start += lines * first.pitch;
    second.start += lines * second.pitch;
    weights.start += lines * weights.pitch;
    target.start += lines * target.pitch;
    master.start += lines * master.pitch;
    work.start += lines * work.pitch;
    noise_start += static_cast<std::uint32_t>(lines) * noise_stride;
  }

  static constexpr std::uint32_t kGolden = 0x9E3779B9;

  Run gradient;
  Run first;
  Run second;
  Run weights;
  Run target;
  Run master;
  Run work;
  ChangeSums* changes;
  Coefficients c;
  float weight_factor;
  float weight_share;  ///< The factor without decay.
  std::uint32_t noise_step;
  std::uint32_t noise_stride;
  std::uint32_t noise_start;
};

[[gnu::noinline]] inline void add_squares(V change, V weights, ChangeSums& sums) {
  const auto total = [](V x) SPANSTEP_LAMBDA {
    Wide squares;
    squares.add_square(Wide(x));
    return squares.total();
  };
  sums.change += total(change);
  sums.weights += total(weights);
}

/// One vector of a line: a whole one, or the `count` elements of its tail.
template <Types kTypes, bool kTail>
class Cursor {
 public:
  SPANSTEP_INLINE Cursor(const Line& line, std::int64_t at, std::int64_t count, VU phases)
      : c(line.c), index(at), line_(line), count_(count), phases_(phases) {}

  [[nodiscard]] SPANSTEP_INLINE V gradient() const {
    return hn::Mul(read(line_.gradient.start, gradient_type()), splat(c.grad_scale));
  }
  [[nodiscard]] SPANSTEP_INLINE V first() const { return read(line_.first.start, state_type()); }
  [[nodiscard]] SPANSTEP_INLINE V second() const { return read(line_.second.start, state_type()); }
  [[nodiscard]] SPANSTEP_INLINE V work() const { return read(line_.work.start, DType::f32); }

  [[nodiscard]] SPANSTEP_INLINE V weights() const {
    const V stored = read(line_.weights.start, type(line_.weights.dtype));
    if (!has_master()) return stored;
    // A master that does not round to the weight is new, or the host has overwritten the weight.
    const V master = read(line_.master.start, DType::f32);
    return hn::IfThenElse(hn::Eq(round_to(line_.weights.dtype, master), stored), master, stored);
  }

  SPANSTEP_INLINE void set_first(V m) const {
    if (state_type() == DType::f32) return write(line_.first.start, DType::f32, m);
    write_state(line_.first.start, m, hn::ShiftRight<16>(noise(0)));
  }

  SPANSTEP_INLINE void set_moments(V m, V v) const {
    if (state_type() == DType::f32) {
      write(line_.first.start, DType::f32, m);
      write(line_.second.start, DType::f32, v);
    } else {
      const VU bits = noise(0);
      write_state(line_.first.start, m, hn::ShiftRight<16>(bits));
      write_state(line_.second.start, v, hn::And(bits, word(0xFFFF)));
    }
  }

  SPANSTEP_INLINE void set_work(V x) const { write(line_.work.start, DType::f32, x); }

  /// The decayed weights, or only their decay if the change is what is written.
  [[nodiscard]] SPANSTEP_INLINE V decayed(V w) const {
    return hn::Mul(w, splat(line_.weight_factor));
  }

  [[nodiscard]] SPANSTEP_INLINE V undecayed(V w) const {
    return hn::Mul(w, splat(line_.weight_share));
  }

  SPANSTEP_INLINE void set_result(V result) const {
    if (kTypes == Types::mixed && line_.changes != nullptr) [[unlikely]] {
      const V w = weights();
      add_squares(live(hn::Sub(result, undecayed(w))), w, *line_.changes);
    }
    const DType dtype = type(line_.target.dtype);
    if (dtype == DType::f32) {
      write(line_.target.start, DType::f32, result);
    } else if (has_master()) {
      write(line_.master.start, DType::f32, result);
      write(line_.target.start, dtype, result);
    } else {
      write(line_.target.start, dtype,
            round_stochastic(dtype, result, hn::ShiftRight<16>(noise(0x68E31DA4))));
    }
  }

  /// w <- weight_keep * w + step * u
  SPANSTEP_INLINE void apply(V u) const {
    set_result(hn::MulAdd(u, splat(c.step), decayed(weights())));
  }

  /// Zeroes the lanes past the tail.
  [[nodiscard]] SPANSTEP_INLINE V live(V x) const { return kTail ? first_lanes(x, count_) : x; }

  /// This vector of any array that runs beside the line.
  [[nodiscard]] SPANSTEP_INLINE V read(const void* start, DType dtype) const {
    const char* from = static_cast<const char*>(start) + index * size_of(dtype);
    return kTail ? load_first(dtype, from, count_) : load_as(dtype, from);
  }

  SPANSTEP_INLINE void write(void* start, DType dtype, V x) const {
    char* to = static_cast<char*>(start) + index * size_of(dtype);
    kTail ? store_first(dtype, x, to, count_) : store_as(dtype, x, to);
  }

  [[nodiscard]] SPANSTEP_INLINE DType state_type() const {
    return type(line_.first.dtype, DType::bf16) == DType::f32 ? DType::f32 : DType::bf16;
  }

  /// The same place in another line.
  [[nodiscard]] SPANSTEP_INLINE Cursor in(const Line& other) const {
    return {other, index, count_, phases_};
  }

  /// These two ask the cache for the same place some lines further on.
  SPANSTEP_INLINE void expect_inputs(std::int64_t lines, bool second_moment) const {
    expect(line_.gradient, gradient_type(), lines);
    expect(line_.first, state_type(), lines);
    if (second_moment) expect(line_.second, state_type(), lines);
  }
  SPANSTEP_INLINE void expect_weights(std::int64_t lines, bool first_moment) const {
    expect(line_.weights, type(line_.weights.dtype), lines);
    if (first_moment) expect(line_.first, state_type(), lines);
  }

  /// Asks the cache for the operands further along the line. The CPU's own prefetcher starts anew
  /// on every page of every stream.
  SPANSTEP_INLINE void expect_more(bool second_moment) const {
    constexpr std::int64_t kBytesAhead = 512;
    const auto ahead = [&](const Run& run, DType dtype) SPANSTEP_LAMBDA {
      prefetch(run.start + index * size_of(dtype) + kBytesAhead);
    };
    ahead(line_.gradient, gradient_type());
    ahead(line_.weights, type(line_.weights.dtype));
    ahead(line_.first, state_type());
    if (second_moment) ahead(line_.second, state_type());
  }

  const Coefficients& c;
  const std::int64_t index;

 private:
  SPANSTEP_INLINE static DType type(DType dtype, DType if_lean = DType::f32) {
    if (kTypes == Types::mixed) return dtype;
    return kTypes == Types::lean ? if_lean : DType::f32;
  }
  [[nodiscard]] SPANSTEP_INLINE DType gradient_type() const {
    return type(line_.gradient.dtype, DType::bf16);
  }
  [[nodiscard]] SPANSTEP_INLINE bool has_master() const {
    return kTypes == Types::mixed && line_.master.start != nullptr;
  }

  SPANSTEP_INLINE void expect(const Run& run, DType dtype, std::int64_t lines) const {
    prefetch(run.start + lines * run.pitch + index * size_of(dtype));
  }

  /// 32 random bits a lane. The step's key makes each lane uniform, and independent of all other
  /// steps; one round of mixing is enough to hide the pattern between neighbors.
  [[nodiscard]] SPANSTEP_INLINE VU noise(std::uint32_t stream) const {
    const VU x = hn::Add(phases_, word(line_.noise_start + stream));
    return hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), word(0x85EBCA6B));
  }

  /// Rounds to bf16 stochastically. Unlike the weights, state need not keep every kind of NaN.
  SPANSTEP_INLINE void write_state(char* start, V x, VU bits) const {
    const VU sum = hn::Add(bits_of(x), bits);
    if (!kTail) return store_bf16(sum, start + index * size_of(DType::bf16));
    write(start, DType::bf16, from_bits(hn::And(sum, word(0xFFFF0000))));
  }

  const Line& line_;
  const std::int64_t count_;
  const VU phases_;  ///< Each lane's index times the line's `noise_step`.
};

/// Calls `body(cursor)` for each vector of elements [first, end) of one line.
template <class Body>
SPANSTEP_INLINE void walk(Types types, const Line& line, std::int64_t first, std::int64_t end,
                          Body body) {
  const std::int64_t whole = end - (end - first) % kLanes;
  const auto phases_at = [&](std::int64_t index) SPANSTEP_LAMBDA {
    return hn::Mul(hn::Add(hn::Iota(kU, 0), word(static_cast<std::uint32_t>(index))),
                   word(line.noise_step));
  };
  const auto loop = [&]<Types kTypes>() SPANSTEP_LAMBDA {
    VU phases = phases_at(first);
    for (std::int64_t i = first; i < whole; i += kLanes) {
      body(Cursor<kTypes, false>(line, i, 0, phases));
      phases = hn::Add(phases, word(line.noise_step * kLanes));
    }
  };
  if (types == Types::plain) {
    loop.template operator()<Types::plain>();
  } else if (types == Types::lean) {
    loop.template operator()<Types::lean>();
  } else {
    loop.template operator()<Types::mixed>();
  }
  if (whole < end) [[unlikely]]
    body(Cursor<Types::mixed, true>(line, whole, end - whole, phases_at(whole)));
}

template <class Body>
SPANSTEP_INLINE void walk(const Block& block, const Coefficients& c, Body body) {
  const Types types = types_of(block);
  const std::int64_t length = block.length;
  Line line(block, c, 0);
  for (std::int64_t left = block.lines; left > 0; --left, line.advance(1))
    walk(types, line, 0, length, body);
}

SPANSTEP_INLINE V average(V x, V y, Average weights) {
  return hn::MulAdd(x, splat(weights.keep), hn::Mul(y, splat(weights.take)));
}

/// a / b, but 0 where b is 0: with eps 0, an element that has seen no gradient stays put.
SPANSTEP_INLINE V ratio(V a, V b) {
  return hn::IfThenZeroElse(hn::Eq(b, hn::Zero(kF)), hn::Div(a, b));
}

struct Moments {
  V first;
  V second;
};

/// Adam's two averages, taken one step further.
template <class At>
SPANSTEP_INLINE Moments advance_moments(const At& at, V g) {
  const Moments next = {average(at.first(), g, at.c.first),
                        average(at.second(), hn::Mul(g, g), at.c.second)};
  at.set_moments(next.first, next.second);
  return next;
}

/// m / (sqrt(v) + eps)
template <class At>
SPANSTEP_INLINE V adam_direction(const At& at, V m, V v) {
  return ratio(m, hn::Add(hn::Sqrt(v), splat(at.c.eps)));
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
