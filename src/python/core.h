// What the files of spanstep._core share. The package's classes see to locks and lifetimes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <filesystem>
#include <functional>

#include "spanstep/array.h"

namespace spanstep::internal::python {

namespace nb = nanobind;

/// The memory of a Python array, or of a DLPack capsule. _buffers.py decides whether it may be
/// written, and for how long it is valid.
struct Buffer {
  /// NumPy exports no bfloat16, so such arrays come as 16-bit integers, with `is_bf16`.
  Buffer(nb::handle object, bool is_bf16);

  /// These three throw unless it holds floats.
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Array array() const;
  [[nodiscard]] View view() const;

  /// For contiguous memory whose type the package has checked.
  template <class T>
  [[nodiscard]] std::span<T> span() const {
    return {static_cast<T*>(const_cast<void*>(memory.data())), memory.nbytes() / sizeof(T)};
  }

  nb::ndarray<nb::ro, nb::device::cpu> memory;
  bool as_bf16;
};

/// Runs `work` while other threads have the interpreter.
void without_gil(const std::function<void()>& work);

/// From `os.fsencode`.
std::filesystem::path path_from(const nb::bytes& path);

/// The matrices that a rule sees in such weights, with no memory.
View seen_as(Array weights, const Axes& axes, std::string_view name);

void define_optimizer(nb::module_& module);
void define_quantizer(nb::module_& module);
void define_tables(nb::module_& module);

}  // namespace spanstep::internal::python
