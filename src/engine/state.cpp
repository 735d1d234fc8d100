#include <algorithm>

#include "engine/state_layout.h"
#include "exec/views.h"
#include "spanstep/state.h"

namespace spanstep::internal {
namespace {

DType type_of(const StateSpec& spec, const Precision& precision, DType arithmetic) {
  switch (spec.storage) {
    case StateSpec::Storage::moment:
      return arithmetic == DType::f64 ? arithmetic : precision.state_dtype;
    case StateSpec::Storage::precise:
      return arithmetic;
    case StateSpec::Storage::f32:
      return DType::f32;
    case StateSpec::Storage::f64:
      return DType::f64;
    case StateSpec::Storage::bf16:
      return DType::bf16;
  }
  __builtin_unreachable();
}

/// With no memory and no strides yet.
View shape_of(const StateSpec& spec, const ConstView& weights, DType dtype) {
  View tensor(nullptr, dtype, weights.rank, {}, {});
  std::copy_n(weights.shape.begin(), weights.rank, tensor.shape.begin());
  const Extents extent = extent_of(weights);
  switch (spec.axes) {
    case StateSpec::Axes::weights:
      return tensor;
    case StateSpec::Axes::slots:  // One more axis in front, or one stack after another.
      if (tensor.rank < 3)
        tensor = {nullptr, dtype, tensor.rank + 1, {1, tensor.shape[0], tensor.shape[1]}, {}};
      tensor.shape[0] *= spec.count;
      return tensor;
    case StateSpec::Axes::rows:
      tensor.shape[tensor.rank - 1] = 1;
      return tensor;
    case StateSpec::Axes::columns:
      if (tensor.rank > 1) tensor.shape[tensor.rank - 2] = 1;
      return tensor;
    case StateSpec::Axes::flat_rows:
      return {nullptr, dtype, 1, {extent[0] * extent[1]}, {}};
    case StateSpec::Axes::blocks:
      return {nullptr, dtype, 1, {extent[0] * extent[1] * blocks_in(extent[2])}, {}};
    case StateSpec::Axes::fixed:
      return {nullptr, dtype, 1, {spec.count}, {}};
  }
  __builtin_unreachable();
}

/// From one slot's matrix to the next. A step reads all slots side by side, and large ones would
/// all fall into the same sets of the cache, so those are an odd number of lines apart.
std::int64_t slot_stride(const View& slots) {
  const std::int64_t area = slots.size() / std::max<std::int64_t>(slots.shape[0], 1);
  const std::int64_t line = kCacheLine / size_of(slots.dtype);
  return area < 512 * line ? area : round_up(area, 2 * line) + 11 * line;
}

/// The distance from a tensor's start to the next one's.
std::int64_t padded_bytes(const View& view, bool has_slots) {
  const std::int64_t count = has_slots ? view.shape[0] * slot_stride(view) : view.size();
  const std::int64_t bytes = round_up(count * size_of(view.dtype), kCacheLine);
  // Large tensors are streamed side by side, and should not keep to the same cache sets.
  return bytes < 1 << 20 ? bytes : bytes + 149 * kCacheLine;
}

}  // namespace
}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

State::State(const Rule& rule, const ConstView& weights, const Precision& precision) {
  validate(rule);
  check_precision(rule, precision);
  check_shape(weights, {"weights"}, Float64::taken);
  check_rank(rule, weights, {});
  const DType arithmetic = arithmetic_type(rule, weights.dtype);
  if (arithmetic == DType::f64 && precision.state_dtype != DType::f32) {
    fail(name_of(rule), ": state_dtype is ", name_of(precision.state_dtype),
         ", but for f64 weights its state is f64");
  }
  name_owner_ = definition_of(rule).name_owner(rule);
  const StateLayout layout(rule, weights, precision);
  for (const StateSpec& spec : layout.specs) {
    if (spec.name.empty()) continue;
    const View view = shape_of(spec, weights, type_of(spec, precision, arithmetic));
    check_sides(std::span(view.shape).first(view.rank), {spec.name});
    const bool by_columns =
        spec.is_per_weight() && is_column_major(weights) && layout.narrow_count == 0;
    has_slots_.at(count_) = spec.axes == StateSpec::Axes::slots;
    tensors_.at(count_++) = {
        spec.name, by_columns ? row_major(view.transposed()).transposed() : row_major(view)};
  }
}

std::size_t State::bytes() const {
  std::int64_t total = 0;
  for (std::size_t i = 0; i < count_; ++i) total += padded_bytes(tensors_[i].view, has_slots_[i]);
  return total;
}

void State::place(std::span<std::byte> memory) {
  if (memory.size() < bytes()) {
    fail("state: the memory has ", memory.size(), " bytes, but ", bytes(), " are needed");
  }
  std::byte* next = memory.data();
  for (std::size_t i = 0; i < count_; ++i) {
    View& view = tensors_[i].view;
    view.data = next;
    if (has_slots_[i]) view.strides[0] = slot_stride(view);
    next += padded_bytes(view, has_slots_[i]);
  }
}

const View& State::operator[](std::string_view name) const {
  if (const View* view = find_tensor(*this, name)) return *view;
  std::string names;
  for (const StateTensor& tensor : tensors()) names += text(names.empty() ? "" : ", ", tensor.name);
  fail("state: there is no tensor \"", name, "\", only: ", names.empty() ? "none" : names);
}

View& State::operator[](std::string_view name) {
  return const_cast<View&>(std::as_const(*this)[name]);
}

}  // namespace spanstep
