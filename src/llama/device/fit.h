#pragma once

namespace spanstep::llama {

/// Null if the ggml in this process has the layouts that the plugin was compiled for, and else what
/// differs. ggml's own version number of its interface stays the same through many such changes.
const char* misfit_of_host();

}  // namespace spanstep::llama
