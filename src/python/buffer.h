#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>

#include "spanstep/c_api.h"

namespace spanstep::internal::python {

namespace nb = nanobind;

/// The memory of a Python array, or of a DLPack capsule. _buffers.py decides whether it may be
/// written, and for how long it is valid.
struct Buffer {
  /// NumPy exports no bfloat16, so such arrays come as 16-bit integers, with `is_bf16`.
  Buffer(nb::handle object, bool is_bf16) : as_bf16(is_bf16) {
    if (!nb::try_cast(object, array, false)) {
      throw nb::type_error(
          "it is not an array on the CPU, with DLPack or the buffer protocol and strides of whole "
          "elements");
    }
  }

  [[nodiscard]] std::int32_t dtype() const {
    const nb::dlpack::dtype type = array.dtype();
    const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
    if (as_bf16 || (code == nb::dlpack::dtype_code::Bfloat && type.bits == 16))
      return SPANSTEP_BF16;
    if (type == nb::dtype<float>()) return SPANSTEP_F32;
    if (type == nb::dtype<double>()) return SPANSTEP_F64;
    if (code == nb::dlpack::dtype_code::Float && type.bits == 16) return SPANSTEP_F16;
    throw nb::type_error("an array's dtype must be float32, float64, float16 or bfloat16");
  }

  [[nodiscard]] void* data() const { return is_bound ? const_cast<void*>(array.data()) : nullptr; }

  [[nodiscard]] spanstep_array as_array() const {
    return {data(), dtype(), static_cast<std::int32_t>(array.ndim()), array.shape_ptr(),
            array.stride_ptr()};
  }

  [[nodiscard]] spanstep_view as_view() const {
    spanstep_view view = {data(), dtype(), static_cast<std::int32_t>(array.ndim()), {}, {}};
    std::copy_n(array.shape_ptr(), std::min(view.rank, 3), view.shape);
    std::copy_n(array.stride_ptr(), std::min(view.rank, 3), view.strides);
    return view;
  }

  nb::ndarray<nb::ro, nb::device::cpu> array;
  bool as_bf16;
  bool is_bound = true;  ///< False for an array that only lends its shape, type and strides.
};

}  // namespace spanstep::internal::python
