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
};

/// Null if there is no such tensor.
const View* find_tensor(const State& state, std::string_view name);

/// The part of a per-weight tensor that has the shape of the weights: all, or the first slot.
View like_weights(const StateSpec& spec, const View& tensor, const ConstView& weights);

}  // namespace spanstep::internal
