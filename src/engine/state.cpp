#include "spanstep/state.h"

#include <algorithm>

#include "engine/method.h"
#include "engine/state_check.h"
#include "exec/grid.h"
#include "exec/overlap.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

bool is_slots(std::string_view name) { return name == kFirstSlots || name == kSecondSlots; }

bool is_per_weight(std::string_view name) { return name != kPriorities && name != kRowMoments; }

/// Slots are one more axis in front, or, for a stack, one stack after another.
View slots_of(View tensor, std::int64_t capacity) {
  if (tensor.rank < 3) {
    tensor.shape = {1, tensor.shape[0], tensor.shape[1]};
    ++tensor.rank;
  }
  tensor.shape[0] *= capacity;
  return tensor;
}

/// From one slot's matrix to the next. A step reads all slots side by side, and large ones would
/// all fall into the same sets of the cache, so those are an odd number of lines apart.
std::int64_t slot_stride(const View& slots) {
  const std::int64_t area = slots.size() / std::max<std::int64_t>(slots.shape[0], 1);
  const std::int64_t line = kCacheLine / size_of(slots.dtype);
  return area < 512 * line ? area : round_up(area, 2 * line) + 11 * line;
}

/// The distance from a tensor's start to the next one's.
std::int64_t padded_bytes(const StateTensor& tensor) {
  const View& view = tensor.view;
  const std::int64_t count =
      is_slots(tensor.name) ? view.shape[0] * slot_stride(view) : view.size();
  const std::int64_t bytes = round_up(count * size_of(view.dtype), kCacheLine);
  // Large tensors are streamed side by side, and should not keep to the same cache sets.
  return bytes < 1 << 20 ? bytes : bytes + 149 * kCacheLine;
}

}  // namespace

const View* find_tensor(const State& state, std::string_view name) {
  for (const StateTensor& tensor : state.tensors()) {
    if (tensor.name == name) return &tensor.view;
  }
  return nullptr;
}

View first_slot(const View& slots, const ConstView& weights) {
  View slot(slots.data, slots.dtype, weights.rank, weights.shape, slots.strides);
  if (weights.rank < 3) slot.strides = {slots.strides[1], slots.strides[2]};
  return slot;
}

void check_apart(const ConstView& view, const State& state, const Subject& subject,
                 std::string_view owner) {
  for (const StateTensor& tensor : state.tensors()) {
    if (tensor.view.data != nullptr && overlaps(view, tensor.view))
      fail(subject, ": it shares memory with ", Subject{tensor.name, owner});
  }
}

bool same_tensors(const State& a, const State& b) {
  return std::ranges::equal(a.tensors(), b.tensors(), [](const auto& x, const auto& y) {
    return x.name == y.name && x.view.dtype == y.view.dtype && same_shape(x.view, y.view);
  });
}

void check_state(const State& given, const State& needed, const ConstView& weights,
                 std::string_view name) {
  const std::span<const StateTensor> tensors = given.tensors();
  for (const StateTensor& tensor : tensors) check_writable(tensor.view, {tensor.name, name});
  if (!same_tensors(given, needed)) {
    const auto list = [](const State& state) {
      std::string result;
      for (const auto& [label, view] : state.tensors()) {
        result +=
            text(result.empty() ? "" : ", ", label, ' ', name_of(view.dtype), shape_text(view));
      }
      return result.empty() ? "nothing" : result;
    };
    fail(Subject{"state", name}, ": it holds ", list(given), ", but the rule needs ", list(needed));
  }
  if (weights.size() == 0) return;
  const bool by_columns = is_column_major(tensors[0].view);
  const Extents strides = grid_of(tensors[0].view, by_columns).strides;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [label, view] = tensors[i];
    const Subject subject = {label, name};
    if (is_per_weight(label)) {
      const Grid grid = grid_of(is_slots(label) ? first_slot(view, weights) : view, by_columns);
      if (grid.strides[2] != 1) fail(subject, ": its rows or its columns must be contiguous");
      // Slots are walked matrix by matrix, so theirs may be padded.
      if (grid.strides[1] != strides[1] || (!is_slots(label) && grid.strides != strides))
        fail(subject, ": its strides differ from ", tensors[0].name, "'s");
    } else if (grid_of(view).strides[2] != 1) {
      fail(subject, ": it must be contiguous");
    }
    if (label == kSecondSlots && view.shape[0] > 1 &&
        view.strides[0] != given[kFirstSlots].strides[0]) {
      fail(subject, ": its strides differ from ", kFirstSlots, "'s");
    }
    for (const StateTensor& other : tensors.first(i)) {
      if (overlaps(view, other.view)) fail(subject, ": it shares memory with ", other.name);
    }
  }
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

State::State(const Rule& rule, const ConstView& weights, const Precision& precision) {
  validate(rule);
  check("precision", fields_of(bindable(precision)));
  check_shape(weights, {"weights"});
  check_matrix_rule(rule, weights, {});
  const bool by_columns = is_column_major(weights);
  const auto add = [&](std::string_view name, const View& view) {
    check_shape(view, {name});
    tensors_.at(count_++) = {
        name, by_columns ? row_major(view.transposed()).transposed() : row_major(view)};
  };
  const Method method = method_of(rule);
  View moment(nullptr, precision.state_dtype, weights.rank, {}, {});
  std::copy_n(weights.shape.begin(), weights.rank, moment.shape.begin());
  add(method.first, moment);
  if (method.has_second) add(kSecondMoment, moment);
  if (const std::int64_t capacity = method.memory.capacity; capacity > 0) {
    View slots = slots_of(moment, capacity);
    if (method.memory.both_in_bf16) slots.dtype = DType::bf16;
    add(kFirstSlots, slots);
    if (method.memory.both_in_bf16) add(kSecondSlots, slots);
    add(kPriorities, View(nullptr, DType::f32, 1, {capacity}, {}));
  }
  if (method.iteration.row_norm_beta) {
    const Extents extent = extent_of(weights);
    add(kRowMoments, View(nullptr, DType::f32, 1, {extent[0] * extent[1]}, {}));
  }
  if (weights.dtype != DType::f32 && precision.half_weights == HalfWeights::master_copy) {
    moment.dtype = DType::f32;
    add(kMaster, moment);
  }
}

std::size_t State::bytes() const {
  std::int64_t total = 0;
  for (const StateTensor& tensor : tensors()) total += padded_bytes(tensor);
  return total;
}

void State::place(std::span<std::byte> memory) {
  if (memory.size() < bytes()) {
    fail("state: the memory has ", memory.size(), " bytes, but ", bytes(), " are needed");
  }
  std::byte* next = memory.data();
  for (StateTensor& tensor : tensors()) {
    tensor.view.data = next;
    if (is_slots(tensor.name)) tensor.view.strides[0] = slot_stride(tensor.view);
    next += padded_bytes(tensor);
  }
}

const View& State::operator[](std::string_view name) const {
  if (const View* view = find_tensor(*this, name)) return *view;
  std::string names;
  for (const StateTensor& tensor : tensors()) names += text(names.empty() ? "" : ", ", tensor.name);
  fail("state: there is no tensor \"", name, "\", only: ", names);
}

View& State::operator[](std::string_view name) {
  return const_cast<View&>(std::as_const(*this)[name]);
}

}  // namespace spanstep
