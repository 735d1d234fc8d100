#include "rules/row_blend_adamw/row_blend_adamw_kernel.h"

#include "simd/row_walk.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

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
/// k = blend / (1 + the standard deviation of log v). Moves 28 bytes a value.
struct RowBlend {
  using Scalars = RowBlendScalars;
  static constexpr int kMoments = 2;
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
  SPANSTEP_INLINE V measure(const At& at, Sums& sums) const {
    const V g = at.gradient();
    const V m = at.advance(0, g, s.first);
    const V v = at.advance(1, hn::Mul(g, g), s.second);
    const VI bits = hn::BitCast(kI, v);
    const VI floor = hn::Set(kI, s.eps_squared_bits);
    const VI floored = hn::IfThenElse(hn::Eq(bits, hn::Zero(kI)), floor, hn::Max(bits, floor));
    const Wide log(at.live(approximate_log2(floored)));
    const V d = over_root(at, m, v, s.eps);
    sums.direction.add(d);
    sums.moment.add(m);
    sums.log.add(log);
    sums.log_squared.add_square(log);
    return d;
  }

  template <class At>
  SPANSTEP_INLINE V direction(const At& at) const {
    return over_root(at, at.moment(0), at.moment(1), s.eps);
  }

  [[nodiscard]] RowFactors factors(const RowSums& sums, const Rows& shape) const {
    constexpr double kLogOfTwo = 0.6931471805599453;
    const double share = 1 / static_cast<double>(shape.columns);
    const double mean = sums.values[kLog] * share;
    const double variance = most(sums.values[kLogSquared] * share - mean * mean, 0.0);
    const double k = s.blend / (1 + kLogOfTwo * __builtin_sqrt(variance));
    const double lengths = Squares::root(sums.values[kDirection]) /
                           most(Squares::root(sums.values[kMoment]), kLeastRowNorm);
    return {static_cast<float>(1 - k), static_cast<float>(k * lengths)};
  }

  template <class At>
  SPANSTEP_INLINE static void apply(const At& at, V d, V of_direction, V of_moment) {
    at.apply(hn::MulAdd(d, of_direction, hn::Mul(at.moment(0), of_moment)));
  }

  Scalars s;
};

}  // namespace

void row_blend_adamw_kernel(const Block& block, const Rows& rows) {
  walk_rows<RowBlend>(block, rows);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
