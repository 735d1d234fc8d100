#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "buffer.h"

namespace spanstep::internal::python {

/// Arrays that an optimizer has for the length of one call, so that it is left with no pointer to
/// them however the call ends. Their parameters have nothing bound before or after.
class Loan {
 public:
  Loan() = default;

  /// Each of `entries` is (parameter, weights, gradient, output, rows), and may end early. An array
  /// is a `Buffer`, a DLPack capsule or None. With `rows`, the gradient is sparse.
  Loan(spanstep_optimizer* optimizer, nb::handle entries) : optimizer_(optimizer) {
    for (const nb::handle given : entries) {
      const auto parts = nb::cast<nb::tuple>(given);
      Entry& entry = entries_.emplace_back(Entry{nb::cast<std::int64_t>(parts[0])});
      entry.weights = array_at(parts, 1);
      const Buffer* gradient = buffer_at(parts, 2);
      entry.output = array_at(parts, 3);
      if (const Buffer* rows = buffer_at(parts, 4); rows != nullptr && gradient != nullptr) {
        entry.rows = static_cast<const std::int64_t*>(rows->data());
        entry.values = gradient->as_view();
      } else if (gradient != nullptr) {
        entry.gradient = gradient->as_array();
      }
    }
  }

  /// Neither this nor `unbind` needs the GIL.
  [[nodiscard]] spanstep_status bind() const {
    for (const auto& [param, weights, gradient, output, values, rows] : entries_) {
      spanstep_status status = SPANSTEP_OK;
      const auto set = [&, id = param](auto function, const std::optional<spanstep_array>& array) {
        if (array && status == SPANSTEP_OK) status = function(optimizer_, id, &*array);
      };
      set(spanstep_optimizer_set_weights_array, weights);
      set(spanstep_optimizer_set_output_array, output);
      set(spanstep_optimizer_set_grad_array, gradient);
      if (values && status == SPANSTEP_OK)
        status = spanstep_optimizer_set_grad_rows(optimizer_, param, rows, &*values);
      if (status != SPANSTEP_OK) return status;
    }
    return SPANSTEP_OK;
  }

  void unbind() const {
    for (const Entry& entry : entries_) {
      if (entry.gradient || entry.values)
        spanstep_optimizer_set_grad_array(optimizer_, entry.param, nullptr);
      if (entry.output) spanstep_optimizer_set_output_array(optimizer_, entry.param, nullptr);
      spanstep_optimizer_set_weights_array(optimizer_, entry.param, nullptr);
    }
  }

 private:
  struct Entry {
    std::int64_t param;
    std::optional<spanstep_array> weights = {};
    std::optional<spanstep_array> gradient = {};
    std::optional<spanstep_array> output = {};
    std::optional<spanstep_view> values = {};
    const std::int64_t* rows = nullptr;
  };

  const Buffer* buffer_at(const nb::tuple& parts, std::size_t index) {
    if (index >= parts.size() || parts[index].is_none()) return nullptr;
    const nb::handle object = parts[index];
    if (PyCapsule_CheckExact(object.ptr())) return &held_.emplace_back(object, false);
    return &held_.emplace_back(nb::cast<const Buffer&>(object));
  }

  std::optional<spanstep_array> array_at(const nb::tuple& parts, std::size_t index) {
    const Buffer* buffer = buffer_at(parts, index);
    return buffer == nullptr ? std::nullopt : std::optional(buffer->as_array());
  }

  spanstep_optimizer* optimizer_ = nullptr;
  std::vector<Entry> entries_;
  std::deque<Buffer> held_;
};

}  // namespace spanstep::internal::python
