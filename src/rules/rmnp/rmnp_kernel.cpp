#include "rules/rmnp/rmnp_kernel.h"

#include "simd/row_walk.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

/// m <- ema(m, g), x = ema(m, g), u = x / |x| * max(1, sqrt(rows / columns)) for each row. Moves
/// 20 bytes a value.
struct RmnpRows {
  using Scalars = RmnpScalars;
  static constexpr int kMoments = 1;

  struct Sums {
    template <class Visit>
    SPANSTEP_INLINE void visit(Visit with) const {
      with(0, blend.lanes());
    }

    Squares blend;
  };

  template <class At>
  SPANSTEP_INLINE V measure(const At& at, Sums& sums) const {
    const V g = at.gradient();
    const V x = at.average(at.advance(0, g, s.momentum), g, s.blend);
    sums.blend.add(x);
    return x;
  }

  template <class At>
  SPANSTEP_INLINE V direction(const At& at) const {
    return at.average(at.moment(0), at.gradient(), s.blend);
  }

  static RowFactors factors(const RowSums& sums, const Rows& shape) {
    const double aspect = static_cast<double>(shape.rows) / static_cast<double>(shape.columns);
    const double scale = __builtin_sqrt(most(aspect, 1.0));
    return {static_cast<float>(scale / most(Squares::root(sums.values[0]), kLeastRowNorm))};
  }

  template <class At>
  SPANSTEP_INLINE static void apply(const At& at, V x, V inverse_norm, V /*unused*/) {
    at.apply(hn::Mul(x, inverse_norm));
  }

  Scalars s;
};

}  // namespace

void rmnp_kernel(const Block& block, const Rows& rows) { walk_rows<RmnpRows>(block, rows); }

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
