// What the user sets, and what the user is told.
#pragma once

#include <array>
#include <string>

#include "ggml.h"

namespace spanstep::llama {

/// Writes a line to llama.cpp's log.
void say(ggml_log_level level, const std::string& message);

/// The bits of the keys and of the values, from SPANSTEP_KV_BITS. It throws if that is malformed.
std::array<int, 2> bits_from_environment();

}  // namespace spanstep::llama
