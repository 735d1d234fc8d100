#include "engine/true_weights.h"

#include "engine/state_layout.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

void start_from_weights(const BoundParam& param, const Extents& at, const kernels::Block& block,
                        Isa isa) {
  for (std::size_t k = 0; k < param.starting.size(); ++k) {
    if (!param.starting[k]) continue;
    const Grid& tensor = k == StateLayout::kAverage ? param.average : param.state.at(k);
    kernels::memory_kernels(isa).copy(block.weights, lines_at(tensor, at), block.lines,
                                      block.length);
    if (block.master == nullptr) continue;
    SPANSTEP_ASSERT(tensor.dtype == DType::f32);
    for (std::int64_t line = 0; line < block.lines; ++line) {
      auto* values = reinterpret_cast<float*>(tensor.address(at)) + line * block.state_stride;
      const float* master = static_cast<const float*>(block.master) + line * block.state_stride;
      for (std::int64_t i = 0; i < block.length; ++i)
        values[i] = static_cast<float>(true_weight(values[i], block.weights.dtype, master[i]));
    }
  }
}

}  // namespace spanstep::internal
