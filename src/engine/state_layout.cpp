#include "engine/state_layout.h"

#include <algorithm>

namespace spanstep::internal {

StateLayout::StateLayout(const Rule& rule, const ConstView& weights, const Precision& precision) {
  std::ranges::copy(definition_of(rule).state(rule, weights.rank), specs.begin());
  for (int k = 0; precision.state_dtype == DType::i8 && k < kernels::kMaxNarrow; ++k) {
    const auto [codes, scales] = specs[k].narrow;
    if (specs[k].name.empty() || codes.empty()) break;
    specs[k] = {codes};
    specs[kernels::kMaxNarrow + narrow_count++] = {.name = scales,
                                                   .axes = StateSpec::Axes::blocks,
                                                   .storage = StateSpec::Storage::bf16,
                                                   .is_square = true};
  }
  if (size_of(weights.dtype) == 2 && precision.half_weights == HalfWeights::master_copy) {
    specs[kMaster] = {.name = kMasterName, .storage = StateSpec::Storage::f32};
  }
  if (group_options(rule).average_decay) {
    specs[kAverage] = {
        .name = kAverageName,
        .storage = weights.dtype == DType::f64 ? StateSpec::Storage::f64 : StateSpec::Storage::f32,
        .start = StateSpec::Start::weights};
  }
}

const View* find_tensor(const State& state, std::string_view name) {
  for (const StateTensor& tensor : state.tensors()) {
    if (tensor.name == name) return &tensor.view;
  }
  return nullptr;
}

View like_weights(const StateSpec& spec, const View& tensor, const ConstView& weights) {
  View part(tensor.data, tensor.dtype, weights.rank, weights.shape, tensor.strides);
  if (spec.axes == StateSpec::Axes::slots && weights.rank < 3) {
    part.strides = {tensor.strides[1], tensor.strides[2]};
  }
  return part;
}

}  // namespace spanstep::internal
