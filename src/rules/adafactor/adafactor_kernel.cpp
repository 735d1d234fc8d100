// The three stages move 8, 4 and 12 bytes a value of a matrix.

#include "rules/adafactor/adafactor_kernel.h"

#include "simd/double_cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

template <class At, class Vector>
SPANSTEP_INLINE Vector by_variance(const At& at, Vector g, Vector variance, const Scalar& limit) {
  return hn::Mul(g, hn::Min(hn::Div(at.splat(1), hn::Sqrt(variance)), at.splat(limit)));
}

/// Calls `body(cursor, u)` with the direction before its gain, for each vector of a matrix.
template <class Body>
SPANSTEP_INLINE void walk_factored(const Block& block, const AdafactorFactors f, Body body) {
  const Types types = types_of(block);
  Line line(block, 0);
  for (std::int64_t number = 0; number < block.lines; ++number, line.advance(1)) {
    const Scalar own = types == Types::doubles ? static_cast<const double*>(f.of_lines)[number]
                                               : static_cast<const float*>(f.of_lines)[number];
    walk_elements(types, line, block.length, [&](const auto& at) SPANSTEP_LAMBDA {
      prefetch(line.gradient.start + at.index * line.gradient.width + 4 * kBytesAhead);
      const auto factor = hn::Mul(at.splat(own), at.read(f.of_positions, at.precise_type()));
      body(at, at.live(hn::Mul(at.gradient(), hn::Min(factor, at.splat(f.limit)))));
    });
  }
}

void sum_gradients(const Block& block, double* lines, double* positions, AdafactorSums& sums) {
  const Types types = types_of(block);
  Wide weights;
  Line line(block, 0);
  for (std::int64_t number = 0; number < block.lines; ++number, line.advance(1)) {
    Wide along;
    walk_elements(types, line, block.length, [&](const auto& at) SPANSTEP_LAMBDA {
      at.prefetch_ahead(0);
      const Wide g(at.gradient());
      along.add_square(g);
      weights.add_square(Wide(at.weights()));
      for (int part = 0; part < (at.precise_type() == DType::f64 ? 1 : Wide::kParts); ++part) {
        double* across = positions + at.index + part * Wide::kPartLanes;
        hn::StoreU(hn::MulAdd(g.parts[part], g.parts[part], hn::LoadU(kD, across)), kD, across);
      }
    });
    lines[number] += along.total();
  }
  sums.weights += weights.total();
}

void sum_directions(const Block& block, const AdafactorFactors& factors, AdafactorSums& sums) {
  Wide directions;
  if (factors.of_lines != nullptr) {
    walk_factored(block, factors,
                  [&](const auto&, auto u) SPANSTEP_LAMBDA { directions.add_square(Wide(u)); });
  } else {
    const auto s = block.scalars->own<AdafactorScalars>();
    const Scalar limit = factors.limit;
    Wide weights;
    walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
      const auto g = at.gradient();
      directions.add_square(
          Wide(by_variance(at, g, at.advance(0, hn::Mul(g, g), s.variance), limit)));
      weights.add_square(Wide(at.weights()));
    });
    sums.weights += weights.total();
  }
  sums.direction += directions.total();
}

void apply_directions(const Block& block, const AdafactorFactors& factors) {
  const AdafactorFactors f = factors;
  if (f.of_lines != nullptr) {
    return walk_factored(block, f, [&](const auto& at, auto u) SPANSTEP_LAMBDA {
      at.prefetch_ahead(0);
      at.apply(hn::Mul(u, at.splat(f.gain)));
    });
  }
  walk_elements(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.apply(hn::Mul(by_variance(at, at.gradient(), at.moment(0), f.limit), at.splat(f.gain)));
  });
}

}  // namespace

const AdafactorKernels kAdafactorKernels = {sum_gradients, sum_directions, apply_directions};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
