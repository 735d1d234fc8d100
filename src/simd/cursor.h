// Walks a block vector by vector. A rule is written once against `Cursor`, which supplies types,
// tails, master weights and stochastic rounding.
#pragma once

#include "simd/line.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

[[gnu::noinline]] inline void record(V change, V weights, ChangeSums& sums) {
  add_squares(Wide(change), Wide(weights), sums);
}

/// Adds a float32 change to so many float64 weights, and to their average if there is one.
[[gnu::noinline]] inline void move_doubles(V change, const double* weights, double* target,
                                           double* average, double weight_share,
                                           double average_rate, std::int64_t count) {
  double changes[kLanes];
  Wide(change).store_to(changes);
  for (std::int64_t i = 0; i < count; ++i) {
    if (average != nullptr) average[i] += (weights[i] + changes[i] - average[i]) * average_rate;
    target[i] = weights[i] * weight_share + changes[i];
  }
}

/// One vector of a line: a whole one, or the `count` elements of its tail.
template <Types kTypes, bool kTail>
class Cursor {
 public:
  SPANSTEP_INLINE Cursor(const Line& line, std::int64_t at, std::int64_t count, VU phases)
      : descent(line.descent), index(at), line_(line), count_(count), phases_(phases) {}

  [[nodiscard]] SPANSTEP_INLINE static V splat(const Scalar& x) { return hn::Set(kF, x.single); }

  /// keep * x + take * y
  [[nodiscard]] SPANSTEP_INLINE static V average(V x, V y, const Average& weights) {
    return hn::MulAdd(x, splat(weights.keep), hn::Mul(y, splat(weights.take)));
  }

  /// Scaled, and so clipped.
  [[nodiscard]] SPANSTEP_INLINE V gradient() const {
    return hn::Mul(read(line_.gradient.start, gradient_type()), splat(line_.grad_scale));
  }

  [[nodiscard]] SPANSTEP_INLINE V weights() const {
    const V stored = read(line_.weights.start, weight_type());
    if (!has_master()) return stored;
    // A master that does not round to the weight is new, or the host has overwritten the weight.
    const V master = read(in_state(line_.master, DType::f32), DType::f32);
    return hn::IfThenElse(hn::Eq(round_to(weight_type(), master), stored), master, stored);
  }

  /// State tensor `k`, which is stored as the group's `state_dtype` says.
  [[nodiscard]] SPANSTEP_INLINE V moment(int k) const {
    return read(state(k, moment_type()), moment_type());
  }

  SPANSTEP_INLINE void set_moment(int k, V x) const {
    void* start = state(k, moment_type());
    if (moment_type() != DType::bf16) return write(start, moment_type(), x);
    // Two tensors share a draw. Unlike the weights, they need not keep every kind of NaN.
    const VU bits = noise(k / 2 * 0x3C6EF372U);
    const VU sum =
        hn::Add(bits_of(x), k % 2 == 0 ? hn::ShiftRight<16>(bits) : hn::And(bits, word(0xFFFF)));
    if (!kTail) return store_bf16(sum, static_cast<std::uint16_t*>(start) + index);
    write(start, DType::bf16, from_bits(hn::And(sum, word(0xFFFF0000))));
  }

  /// Takes state tensor `k` one step toward `x`, and returns it.
  SPANSTEP_INLINE V advance(int k, V x, const Average& weights) const {
    const V next = average(moment(k), x, weights);
    set_moment(k, next);
    return next;
  }

  /// The type of `Storage::precise` tensors, and of arithmetic.
  [[nodiscard]] SPANSTEP_INLINE static DType precise_type() { return DType::f32; }

  /// This line of state tensor `k`, for `read` and `write`.
  [[nodiscard]] SPANSTEP_INLINE char* state(int k, DType dtype) const {
    return in_state(line_.state[k], dtype);
  }

  [[nodiscard]] SPANSTEP_INLINE V work() const { return read(line_.work.start, DType::f32); }
  SPANSTEP_INLINE void set_work(V x) const { write(line_.work.start, DType::f32, x); }

  /// What weight decay adds to `w`.
  [[nodiscard]] SPANSTEP_INLINE V decay(V w) const { return hn::Mul(w, splat(descent.decay)); }

  /// Adds `change` to the weights `w`.
  SPANSTEP_INLINE void move(V change, V w) const {
    const V result = hn::MulAdd(w, splat(line_.weight_share), change);
    if (kTypes == Types::mixed && line_.changes != nullptr) [[unlikely]] {
      record(live(change), w, *line_.changes);
    }
    const DType dtype = kTypes == Types::mixed ? line_.target.dtype : weight_type();
    if (dtype == DType::f64) [[unlikely]] {
      const auto here = [&](char* start)
                            SPANSTEP_LAMBDA { return reinterpret_cast<double*>(start) + index; };
      return move_doubles(change, here(line_.weights.start), here(line_.target.start),
                          line_.average == nullptr ? nullptr : here(in_state(line_.average, dtype)),
                          line_.weight_share.wide, line_.average_rate.wide,
                          kTail ? count_ : kLanes);
    }
    if (line_.average != nullptr) [[unlikely]] {
      // Not as keep * a + take * w, where float32 would round a decay such as 0.9999 by too much.
      char* start = in_state(line_.average, DType::f32);
      prefetch_at(start + kBytesAhead, 4);
      const V a = read(start, DType::f32);
      write(start, DType::f32,
            hn::MulAdd(hn::Sub(hn::Add(w, change), a), splat(line_.average_rate), a));
    }
    if (kTypes == Types::mixed && line_.rounds_change) [[unlikely]] {
      // The host's own sum would lose a small change. So it gets the way from its weights to those
      // that a step in place would leave.
      const V next = hn::Add(w, change);
      if (has_master()) write(in_state(line_.master, DType::f32), DType::f32, next);
      const V stored = round_to(weight_type(), has_master() ? next : dithered(weight_type(), next));
      write(line_.target.start, dtype, hn::Sub(stored, read(line_.weights.start, weight_type())));
    } else if (dtype == DType::f32) {
      write(line_.target.start, DType::f32, result);
    } else {
      if (has_master()) write(in_state(line_.master, DType::f32), DType::f32, result);
      write(line_.target.start, dtype, has_master() ? result : dithered(dtype, result));
    }
  }

  /// The standard step along the direction `u`, from the weights `w`.
  SPANSTEP_INLINE void apply(V u, V w) const {
    move(hn::MulAdd(u, splat(descent.step), decay(w)), w);
  }
  SPANSTEP_INLINE void apply(V u) const { apply(u, weights()); }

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

  [[nodiscard]] SPANSTEP_INLINE DType moment_type() const {
    const bool is_half =
        kTypes == Types::lean || (kTypes == Types::mixed && line_.moment_type != DType::f32);
    return is_half ? DType::bf16 : DType::f32;
  }

  /// The same place in another line.
  [[nodiscard]] SPANSTEP_INLINE Cursor in(const Line& other) const {
    return {other, index, count_, phases_};
  }

  /// These two ask the cache for the same place some lines further on, with so many moments.
  SPANSTEP_INLINE void prefetch_inputs(std::int64_t lines, int moments) const {
    prefetch_at(line_.gradient, gradient_type(), lines * line_.gradient.pitch);
    prefetch_moments(moments, lines * line_.state_stride * size_of(moment_type()));
  }
  SPANSTEP_INLINE void prefetch_weights(std::int64_t lines, int moments) const {
    prefetch_at(line_.weights, weight_type(), lines * line_.weights.pitch);
    prefetch_moments(moments, lines * line_.state_stride * size_of(moment_type()));
  }

  /// Asks the cache for the operands further along the line.
  SPANSTEP_INLINE void prefetch_ahead(int moments) const {
    prefetch_at(line_.gradient, gradient_type(), kBytesAhead);
    prefetch_at(line_.weights, weight_type(), kBytesAhead);
    prefetch_moments(moments, kBytesAhead);
  }

  const Descent& descent;
  const std::int64_t index;

 private:
  [[nodiscard]] SPANSTEP_INLINE DType weight_type() const {
    if (kTypes == Types::mixed) return line_.weights.dtype;
    return kTypes == Types::mastered ? DType::bf16 : DType::f32;
  }
  [[nodiscard]] SPANSTEP_INLINE DType gradient_type() const {
    if (kTypes == Types::mixed) return line_.gradient.dtype;
    return kTypes == Types::plain ? DType::f32 : DType::bf16;
  }
  [[nodiscard]] SPANSTEP_INLINE bool has_master() const {
    return kTypes == Types::mastered || (kTypes == Types::mixed && line_.master != nullptr);
  }

  [[nodiscard]] SPANSTEP_INLINE char* in_state(void* tensor, DType dtype) const {
    return static_cast<char*>(tensor) + line_.state_start * size_of(dtype);
  }

  SPANSTEP_INLINE void prefetch_at(const char* start, std::int64_t width) const {
    prefetch(start + index * width);
  }
  SPANSTEP_INLINE void prefetch_at(const Run& run, DType dtype, std::int64_t bytes) const {
    prefetch_at(run.start + bytes, kTypes == Types::mixed ? run.width : size_of(dtype));
  }

  SPANSTEP_INLINE void prefetch_moments(int count, std::int64_t bytes) const {
#pragma GCC unroll 6
    for (int k = 0; k < count; ++k)
      prefetch_at(state(k, moment_type()) + bytes, size_of(moment_type()));
  }

  [[nodiscard]] SPANSTEP_INLINE VU noise(std::uint32_t stream) const {
    return random_bits(hn::Add(phases_, word(line_.noise_start + stream)));
  }

  [[nodiscard]] SPANSTEP_INLINE V dithered(DType dtype, V x) const {
    return round_stochastic(dtype, x, hn::ShiftRight<16>(noise(0x68E31DA4)));
  }

  const Line& line_;
  const std::int64_t count_;
  const VU phases_;  ///< Each lane's index times the line's `noise_step`.
};

/// Calls `body(cursor)` for each vector of elements [first, end) of one line.
template <class Body>
SPANSTEP_INLINE void walk(Types types, const Line& line, std::int64_t first, std::int64_t end,
                          Body body) {
  SPANSTEP_ASSERT(types != Types::doubles && first >= 0 && first <= end);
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
  } else if (types == Types::mastered) {
    loop.template operator()<Types::mastered>();
  } else {
    loop.template operator()<Types::mixed>();
  }
  if (whole < end) [[unlikely]]
    body(Cursor<Types::mixed, true>(line, whole, end - whole, phases_at(whole)));
}

/// The same for every line of a block.
template <class Body>
SPANSTEP_INLINE void walk(const Block& block, Body body) {
  const Types types = types_of(block);
  const std::int64_t length = block.length;
  Line line(block, 0);
  for (std::int64_t left = block.lines; left > 0; --left, line.advance(1))
    walk(types, line, 0, length, body);
}

/// a / b, but 0 where b is 0: with eps 0, an element that has seen no gradient stays put.
template <class Vector>
SPANSTEP_INLINE Vector ratio(Vector a, Vector b) {
  return hn::IfThenZeroElse(hn::Eq(b, hn::Zero(hn::DFromV<Vector>())), hn::Div(a, b));
}

/// x / (sqrt(squares) + eps)
template <class At, class Vector>
SPANSTEP_INLINE Vector over_root(const At& at, Vector x, Vector squares, const Scalar& eps) {
  return ratio(x, hn::Add(hn::Sqrt(squares), at.splat(eps)));
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
