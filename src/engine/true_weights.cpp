#include "engine/true_weights.h"

#include <bit>
#include <functional>

#include "engine/block_loader.h"
#include "exec/float_mode.h"

namespace spanstep::internal {
namespace {

std::uint64_t fingerprint_of(const ConstView& weights, DType dtype) {
  const FloatMode mode(FloatMode::keep);
  std::uint64_t sum = 0;
  all_elements(weights, [&](const std::byte* at) {
    sum += scramble(std::bit_cast<std::uint64_t>(rounded(read_double(at, weights.dtype), dtype)));
    return true;
  });
  return sum;
}

bool holds_zeros(const kernels::Lines& lines, const kernels::Block& block) {
  const std::int64_t width = size_of(lines.dtype);
  for (std::int64_t line = 0; line < block.lines; ++line) {
    const auto* start = static_cast<const char*>(lines.data) + line * lines.stride * width;
    if (std::any_of(start, start + block.length * width, std::identity())) return false;
  }
  return true;
}

}  // namespace

void start_from_weights(const BoundParam& param, const Extents& at, const kernels::Block& block,
                        Isa isa) {
  for (std::size_t k = 0; k < param.starting.size(); ++k) {
    if (!param.starting[k]) continue;
    const Grid& tensor = k == StateLayout::kAverage ? param.average : param.state.at(k);
    if (k == StateLayout::kAverage && !holds_zeros(lines_at(tensor, at), block)) continue;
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

void undo_average(const BoundParam& param, const Extents& at, const kernels::Block& block) {
  const std::optional<Evaluation> evaluation = param.definition->evaluation(*param.rule);
  if (!evaluation) return;
  const StateSpecs specs = param.definition->state(*param.rule, param.sides.is_flat ? 1 : 2);
  const Grid& tensor = param.state.at(
      std::ranges::find(specs, evaluation->tensor, &StateSpec::name) - specs.begin());
  const DType dtype = block.weights.dtype;
  auto* masters = static_cast<float*>(block.master);
  for (std::int64_t line = 0; line < block.lines; ++line) {
    for (std::int64_t i = 0; i < block.length; ++i) {
      void* weight = static_cast<std::byte*>(block.weights.data) +
                     (line * block.weights.stride + i) * size_of(dtype);
      const std::int64_t place = line * block.state_stride + i;
      const double value =
          read_double(tensor.address(at) + place * size_of(tensor.dtype), tensor.dtype);
      const double average = read_double(weight, dtype);
      // The average has left the master copy alone, so that mostly has the weight to the last bit.
      const bool is_kept =
          masters != nullptr && rounded(evaluation->of(masters[place], value), dtype) == average;
      const double own = is_kept ? masters[place]
                                 : (average - evaluation->share * value) / (1 - evaluation->share);
      write_double(weight, dtype, own);
      if (masters != nullptr) masters[place] = static_cast<float>(own);
    }
  }
}

Fingerprints fingerprints_of(const ConstView& weights) {
  Fingerprints result = {};
  for (std::size_t i = 0; i < result.size(); ++i) result[i] = fingerprint_of(weights, DType(i));
  return result;
}

bool has_fingerprint(const ConstView& weights, const Fingerprints& fingerprints) {
  return weights.data != nullptr && fingerprint_of(weights, weights.dtype) ==
                                        fingerprints.at(static_cast<std::size_t>(weights.dtype));
}

}  // namespace spanstep::internal
