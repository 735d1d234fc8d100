// The device's memory. To ggml it is host memory like the CPU's, so that the two backends share
// their graph's tensors with no copy. Only a layer's cache tensors stand in a buffer of a second,
// opaque type, which the CPU backend never reads: their cells are not where the tensors point.
#pragma once

#include <optional>

#include "llama/device/layer.h"

namespace spanstep::llama {

/// `device` is the same at every call.
ggml_backend_buffer_type_t host_buffer_type(ggml_backend_dev_t device);

bool is_own(ggml_backend_buffer_type_t type);

/// The layer whose cache tensor this is, or is a view of. Null if it was given back, or is none.
Layer* layer_of(const ggml_tensor* tensor);

/// The same, but a layer that has seen no flash attention by now is given back first.
Layer* serve_or_give_back(const ggml_tensor* tensor);

/// The side and layer that a tensor's name gives, if it is that of a cache tensor.
std::optional<std::pair<Side, int>> cache_named_by(const ggml_tensor* tensor);

}  // namespace spanstep::llama
