// From a rule's declaration of its state to the tensors of one parameter.
#pragma once

#include "engine/definition.h"

namespace spanstep::internal {

/// The rule's tensors under their indices, and then the engine's own.
struct StateLayout {
  static constexpr std::size_t kMaster = kernels::kMaxState;
  static constexpr std::size_t kAverage = kMaster + 1;
  static constexpr std::string_view kMasterName = "master_weights";
  static constexpr std::string_view kAverageName = "average_weights";
  static constexpr std::string_view kStepName = "step";  ///< Of the count, in a checkpoint.

  static bool is_reserved(std::string_view name) {
    return name == kMasterName || name == kAverageName || name == kStepName;
  }

  StateLayout(const Rule& rule, const ConstView& weights, const Precision& precision);

  /// Calls `visit(index, spec, view)` for each tensor of a state that has this layout.
  template <class Visit>
  void for_each(const State& state, Visit visit) const {
    const StateTensor* tensor = state.tensors().data();
    for (std::size_t k = 0; k < specs.size(); ++k) {
      if (!specs[k].name.empty()) visit(k, specs[k], (tensor++)->view);
    }
  }

  std::array<StateSpec, kAverage + 1> specs;
  int narrow_count = 0;  ///< As in `kernels::Block`.
};

/// The blocks of 8-bit state in a row.
constexpr std::int64_t blocks_in(std::int64_t columns) {
  return divide_up(columns, kernels::kNarrowBlock);
}

/// The scale for one element, in such a tensor for weights of this extent.
inline std::uint16_t* scales_at(void* scales, const Extents& extent, const Extents& at) {
  return static_cast<std::uint16_t*>(scales) + (at[0] * extent[1] + at[1]) * blocks_in(extent[2]) +
         at[2] / kernels::kNarrowBlock;
}

/// Null if there is no such tensor.
const View* find_tensor(const State& state, std::string_view name);

/// The part of a per-weight tensor that has the shape of the weights: all, or the first slot.
View like_weights(const StateSpec& spec, const View& tensor, const ConstView& weights);

}  // namespace spanstep::internal
