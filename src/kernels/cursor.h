// Walks a block vector by vector. A rule is written once against `Cursor`, which supplies types,
// tails, master weights and stochastic rounding.
#pragma once

#include "kernels/convert.h"
#include "kernels/rule_kernels.h"

namespace spanstep::kernels::SPANSTEP_ISA {

/// Loops are compiled for the common all-float32 case, and for any types.
enum class Types { plain, mixed };

SPANSTEP_INLINE bool is_plain(const Block& block) {
  return block.gradient.dtype == DType::f32 && block.first.dtype == DType::f32 &&
         block.weights.dtype == DType::f32 && block.target.dtype == DType::f32;
}

/// One line of a block. A local object, so that stores cannot alias it and it stays in registers.
struct Line {
  SPANSTEP_INLINE Line(const Block& block, const Coefficients& scalars, std::int64_t line)
      : gradient(start(block.gradient, line)),
        first(start(block.first, line)),
        second(start(block.second, line)),
        weights(start(block.weights, line)),
        target(start(block.target, line)),
        master(start(block.master, line)),
        work(start(block.work, line)),
        gradient_type(block.gradient.dtype),
        state_type(block.first.dtype),
        weight_type(block.weights.dtype),
        target_type(block.target.dtype),
        c(scalars),
        weight_factor(block.writes_change ? scalars.weight_loss : scalars.weight_keep),
        noise_step(block.noise.step * kGolden),
        noise_start((block.noise.index + static_cast<std::uint32_t>(line) * block.noise.stride) *
                        kGolden +
                    block.noise.key) {}

  SPANSTEP_INLINE static char* start(const Lines& lines, std::int64_t line) {
    return static_cast<char*>(lines.data) + line * lines.stride * size_of(lines.dtype);
  }

  static constexpr std::uint32_t kGolden = 0x9E3779B9;

  char* gradient;
  char* first;
  char* second;
  char* weights;
  char* target;
  char* master;
  char* work;
  DType gradient_type;
  DType state_type;
  DType weight_type;
  DType target_type;
  Coefficients c;
  float weight_factor;
  std::uint32_t noise_step;
  std::uint32_t noise_start;
};

/// One vector of a line: a whole one, or the `count` elements of its tail.
template <Types kTypes, bool kTail>
class Cursor {
 public:
  SPANSTEP_INLINE Cursor(const Line& line, std::int64_t at, std::int64_t count)
      : c(line.c), index(at), line_(line), count_(count) {}

  [[nodiscard]] SPANSTEP_INLINE V gradient() const {
    return hn::Mul(read(line_.gradient, type(line_.gradient_type)), splat(c.grad_scale));
  }
  [[nodiscard]] SPANSTEP_INLINE V first() const { return read(line_.first, state_type()); }
  [[nodiscard]] SPANSTEP_INLINE V second() const { return read(line_.second, state_type()); }
  [[nodiscard]] SPANSTEP_INLINE V work() const { return read(line_.work, DType::f32); }

  [[nodiscard]] SPANSTEP_INLINE V weights() const {
    const V stored = read(line_.weights, type(line_.weight_type));
    if (!has_master()) return stored;
    // A master that does not round to the weight is new, or the host has overwritten the weight.
    const V master = read(line_.master, DType::f32);
    return hn::IfThenElse(hn::Eq(round_to(line_.weight_type, master), stored), master, stored);
  }

  SPANSTEP_INLINE void set_first(V m) const {
    if (state_type() == DType::f32) return write(line_.first, DType::f32, m);
    write_stochastic(line_.first, DType::bf16, m, hn::ShiftRight<16>(noise(0)));
  }

  SPANSTEP_INLINE void set_moments(V m, V v) const {
    if (state_type() == DType::f32) {
      write(line_.first, DType::f32, m);
      write(line_.second, DType::f32, v);
    } else {
      const VU bits = noise(0);
      write_stochastic(line_.first, DType::bf16, m, hn::ShiftRight<16>(bits));
      write_stochastic(line_.second, DType::bf16, v, hn::And(bits, word(0xFFFF)));
    }
  }

  SPANSTEP_INLINE void set_work(V x) const { write(line_.work, DType::f32, x); }

  /// The decayed weights, or only their decay if the change is what is written.
  [[nodiscard]] SPANSTEP_INLINE V decayed(V w) const {
    return hn::Mul(w, splat(line_.weight_factor));
  }

  SPANSTEP_INLINE void set_result(V result) const {
    const DType dtype = type(line_.target_type);
    if (dtype == DType::f32) {
      write(line_.target, DType::f32, result);
    } else if (has_master()) {
      write(line_.master, DType::f32, result);
      write(line_.target, dtype, result);
    } else {
      write_stochastic(line_.target, dtype, result, hn::ShiftRight<16>(noise(0x68E31DA4)));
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

  const Coefficients& c;
  const std::int64_t index;

 private:
  SPANSTEP_INLINE static DType type(DType dtype) {
    return kTypes == Types::plain ? DType::f32 : dtype;
  }
  [[nodiscard]] SPANSTEP_INLINE DType state_type() const {
    return type(line_.state_type) == DType::f32 ? DType::f32 : DType::bf16;
  }
  [[nodiscard]] SPANSTEP_INLINE bool has_master() const {
    return kTypes == Types::mixed && line_.master != nullptr;
  }

  /// 32 random bits a lane: a Weyl sequence through MurmurHash3's finalizer.
  [[nodiscard]] SPANSTEP_INLINE VU noise(std::uint32_t stream) const {
    const std::uint32_t start =
        line_.noise_start + stream + static_cast<std::uint32_t>(index) * line_.noise_step;
    VU x = hn::Add(word(start), hn::Mul(hn::Iota(kU, 0), word(line_.noise_step)));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), word(0x85EBCA6B));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), word(0xC2B2AE35));
    return hn::Xor(x, hn::ShiftRight<16>(x));
  }

  SPANSTEP_INLINE void write_stochastic(void* start, DType dtype, V x, VU bits) const {
    char* to = static_cast<char*>(start) + index * size_of(dtype);
    kTail ? store_first_stochastic(dtype, x, bits, to, count_)
          : store_stochastic(dtype, x, bits, to);
  }

  const Line& line_;
  const std::int64_t count_;
};

/// Calls `body(cursor)` for each vector of elements [first, end) of one line.
template <class Body>
SPANSTEP_INLINE void walk(const Block& block, const Coefficients& c, std::int64_t line,
                          std::int64_t first, std::int64_t end, Body body) {
  const std::int64_t whole = end - (end - first) % kLanes;
  const Line at(block, c, line);
  if (is_plain(block)) {
    for (std::int64_t i = first; i < whole; i += kLanes)
      body(Cursor<Types::plain, false>(at, i, 0));
  } else {
    for (std::int64_t i = first; i < whole; i += kLanes)
      body(Cursor<Types::mixed, false>(at, i, 0));
  }
  if (whole < end) body(Cursor<Types::mixed, true>(at, whole, end - whole));
}

template <class Body>
SPANSTEP_INLINE void walk(const Block& block, const Coefficients& c, Body body) {
  for (std::int64_t line = 0; line < block.lines; ++line)
    walk(block, c, line, 0, block.length, body);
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

}  // namespace spanstep::kernels::SPANSTEP_ISA
