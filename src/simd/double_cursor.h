// For rules that also compute in float64: `walk_elements` gives their body either kind of cursor.
#pragma once

#include "simd/cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// What `Cursor` offers, where every operand is float64.
class DoubleCursor {
 public:
  SPANSTEP_INLINE DoubleCursor(const Line& line, std::int64_t at, std::int64_t count)
      : descent(line.descent), index(at), line_(line), count_(count) {}

  [[nodiscard]] SPANSTEP_INLINE static VD splat(const Scalar& x) { return hn::Set(kD, x.wide); }
  [[nodiscard]] SPANSTEP_INLINE static VD average(VD x, VD y, const Average& weights) {
    return hn::MulAdd(x, splat(weights.keep), hn::Mul(y, splat(weights.take)));
  }
  [[nodiscard]] SPANSTEP_INLINE static DType precise_type() { return DType::f64; }
  [[nodiscard]] SPANSTEP_INLINE static DType moment_type() { return DType::f64; }

  [[nodiscard]] SPANSTEP_INLINE VD gradient() const {
    return hn::Mul(read(line_.gradient.start), splat(line_.grad_scale));
  }
  [[nodiscard]] SPANSTEP_INLINE VD weights() const { return read(line_.weights.start); }

  [[nodiscard]] SPANSTEP_INLINE char* state(int k, DType /*dtype*/ = {}) const {
    return in_state(line_.state[k]);
  }
  [[nodiscard]] SPANSTEP_INLINE VD moment(int k) const { return read(state(k)); }
  SPANSTEP_INLINE void set_moment(int k, VD x) const { write(state(k), {}, x); }
  SPANSTEP_INLINE VD advance(int k, VD x, const Average& weights) const {
    const VD next = average(moment(k), x, weights);
    set_moment(k, next);
    return next;
  }

  SPANSTEP_INLINE void move(VD change, VD w) const {
    if (line_.changes != nullptr) add_squares(Wide(live(change)), Wide(w), *line_.changes);
    if (line_.average != nullptr) {
      const VD a = read(in_state(line_.average));
      write(in_state(line_.average), {},
            hn::MulAdd(hn::Sub(hn::Add(w, change), a), splat(line_.average_rate), a));
    }
    write(line_.target.start, {}, hn::MulAdd(w, splat(line_.weight_share), change));
  }
  SPANSTEP_INLINE void apply(VD u, VD w) const {
    move(hn::MulAdd(u, splat(descent.step), hn::Mul(w, splat(descent.decay))), w);
  }
  SPANSTEP_INLINE void apply(VD u) const { apply(u, weights()); }

  [[nodiscard]] SPANSTEP_INLINE VD live(VD x) const {
    return is_whole() ? x : hn::IfThenElseZero(hn::FirstN(kD, static_cast<std::size_t>(count_)), x);
  }

  [[nodiscard]] SPANSTEP_INLINE VD read(const void* start, DType /*dtype*/ = {}) const {
    const double* from = static_cast<const double*>(start) + index;
    return is_whole() ? hn::LoadU(kD, from) : load_first_doubles(from, count_);
  }
  SPANSTEP_INLINE void write(void* start, DType /*dtype*/, VD x) const {
    double* to = static_cast<double*>(start) + index;
    is_whole() ? hn::StoreU(x, kD, to) : store_first_doubles(x, to, count_);
  }

  SPANSTEP_INLINE void prefetch_ahead(int moments) const {
    const std::int64_t ahead = index * 8 + kBytesAhead;
    prefetch(line_.gradient.start + ahead);
    prefetch(line_.weights.start + ahead);
    for (int k = 0; k < moments; ++k) prefetch(state(k) + ahead);
  }

  const Descent& descent;
  const std::int64_t index;

 private:
  [[nodiscard]] SPANSTEP_INLINE bool is_whole() const {
    return __builtin_expect(count_ >= kDoubleLanes, 1) != 0;
  }
  [[nodiscard]] SPANSTEP_INLINE char* in_state(void* tensor) const {
    return static_cast<char*>(tensor) + line_.state_start * 8;
  }

  const Line& line_;
  const std::int64_t count_;  ///< From here to the end of the line.
};

/// `walk` over one whole line, in the arithmetic that its types call for.
template <class Body>
SPANSTEP_INLINE void walk_elements(Types types, const Line& line, std::int64_t length, Body body) {
  if (types != Types::doubles) return walk(types, line, 0, length, body);
  for (std::int64_t i = 0; i < length; i += kDoubleLanes) body(DoubleCursor(line, i, length - i));
}

/// The same for every line of a block.
template <class Body>
SPANSTEP_INLINE void walk_elements(const Block& block, Body body) {
  const Types types = types_of(block);
  const std::int64_t length = block.length;
  Line line(block, 0);
  for (std::int64_t left = block.lines; left > 0; --left, line.advance(1))
    walk_elements(types, line, length, body);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
