#pragma once

#include "demo/model.h"

namespace demo {

/// Evaluates the model with its attention computed by a KV cache at several widths, and prints a
/// table.
void print_compression(Model& model, const Batch& validation);

}  // namespace demo
