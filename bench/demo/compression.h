#pragma once

#include "demo/model.h"

namespace demo {

/// Evaluates the model with its keys and values quantized at several widths, and prints a table.
void print_compression(Model& model, const Batch& validation);

}  // namespace demo
