#include "rules/custom/custom_kernel.h"

#include "simd/cursor.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// The user's function works on copies that stay in L1, so memory sees one pass, as with any rule.
void custom_kernel(const Block& block) {
  const auto s = block.scalars->own<CustomScalars>();
  const Types types = types_of(block);
  CustomArrays arrays;
  Line line(block, 0);
  for (std::int64_t left = block.lines; left > 0; --left, line.advance(1)) {
    for (std::int64_t first = 0; first < block.length; first += CustomArrays::kValues) {
      const std::int64_t end = least(block.length, first + CustomArrays::kValues);
      walk(types, line, first, end, [&](const auto& at) SPANSTEP_LAMBDA {
        const std::int64_t i = at.index - first;
        at.prefetch_ahead(s.state_count);
        store(at.gradient(), arrays.gradient + i);
        store(at.weights(), arrays.weights + i);
        store(hn::Zero(kF), arrays.direction + i);
        for (int k = 0; k < s.state_count; ++k) store(at.moment(k), arrays.state[k] + i);
      });
      s.call(s, arrays, end - first);
      walk(types, line, first, end, [&](const auto& at) SPANSTEP_LAMBDA {
        const std::int64_t i = at.index - first;
        for (int k = 0; k < s.state_count; ++k) at.set_moment(k, load(arrays.state[k] + i));
        at.apply(load(arrays.direction + i), load(arrays.weights + i));
      });
    }
  }
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
