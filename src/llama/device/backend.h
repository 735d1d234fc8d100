// Which nodes of llama.cpp's graphs the device takes, and the backend that computes them.
#pragma once

#include "ggml-backend.h"

namespace spanstep::llama {

/// ggml asks this of every node, and first of those of the trial graphs that llama.cpp builds at
/// start-up. So here a layer learns its shape, or is given back before it holds any token.
bool takes_node(ggml_backend_dev_t device, const ggml_tensor* node);

/// Null, after a message, if the settings are wrong.
ggml_backend_t new_backend(ggml_backend_dev_t device, const char* parameters);

void set_threads(ggml_backend_t backend, int threads);

}  // namespace spanstep::llama
