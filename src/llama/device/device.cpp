// The plugin's entry point, and ggml's tables for its one device.
#include <unistd.h>

#include <cstdio>
#include <string_view>

#include "ggml-backend-impl.h"
#include "llama/device/backend.h"
#include "llama/device/buffer.h"
#include "llama/device/fit.h"
#include "llama/device/settings.h"

namespace spanstep::llama {
namespace {

constexpr const char* kName = "SPANSTEP";
constexpr const char* kDescription = "spanstep's quantized KV cache, on the CPU";
/// llama.cpp gives layers, and so their caches, only to devices of this type.
constexpr auto kType = GGML_BACKEND_DEVICE_TYPE_GPU;

void get_memory(ggml_backend_dev_t /*device*/, std::size_t* free, std::size_t* total) {
  *free = *total = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
}

/// Later versions of llama.cpp map no weights at all unless every device says that it may.
template <class Capabilities>
void allow_mapped_weights(Capabilities& capabilities) {
  if constexpr (requires { capabilities.mmap_support; }) capabilities.mmap_support = true;
}

ggml_backend_device make_device(ggml_backend_reg_t registry) {
  ggml_backend_device device = {};
  device.reg = registry;
  ggml_backend_device_i& calls = device.iface;
  calls.get_name = [](ggml_backend_dev_t) { return kName; };
  calls.get_description = [](ggml_backend_dev_t) { return kDescription; };
  calls.get_memory = get_memory;
  calls.get_type = [](ggml_backend_dev_t) { return kType; };
  calls.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = kName;
    properties->description = kDescription;
    properties->type = kType;
    allow_mapped_weights(properties->caps);
    get_memory(self, &properties->memory_free, &properties->memory_total);
  };
  calls.init_backend = new_backend;
  calls.get_buffer_type = host_buffer_type;
  calls.get_host_buffer_type = host_buffer_type;
  calls.supports_op = takes_node;
  calls.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return is_own(type) || ggml_backend_buft_is_host(type);
  };
  return device;
}

ggml_backend_reg make_registry() {
  ggml_backend_reg registry = {};
  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{1}; };
  registry.iface.get_device = [](ggml_backend_reg_t self, std::size_t) {
    static ggml_backend_device device = make_device(self);
    return &device;
  };
  registry.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) -> void* {
    const bool is_known = std::string_view(name) == "ggml_backend_set_n_threads";
    return is_known ? reinterpret_cast<void*>(set_threads) : nullptr;
  };
  return registry;
}

}  // namespace
}  // namespace spanstep::llama

/// Null, or why the plugin declines to load. Python's `load` asks this too.
extern "C" [[gnu::visibility("default")]] const char* spanstep_refusal() {
  static std::string reason;
  try {
    spanstep::llama::bits_from_environment();
    const char* misfit = spanstep::llama::misfit_of_host();
    if (misfit == nullptr) return nullptr;
    reason = std::string("the plugin was built for another version of llama.cpp, and ") + misfit +
             ". Build it again in spanstep's folder, by `python src/llama/build.py` for "
             "llama-cpp-python, or with this llama.cpp's version or source folder as the argument";
  } catch (const std::exception& error) {
    reason = error.what();
  }
  return reason.c_str();
}

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  if (const char* reason = spanstep_refusal()) {
    std::fprintf(stderr, "spanstep: %s\n", reason);  // llama-server exits before it writes its log.
    return nullptr;
  }
  static ggml_backend_reg registry = spanstep::llama::make_registry();
  return &registry;
}
