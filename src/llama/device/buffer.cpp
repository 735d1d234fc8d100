#include "llama/device/buffer.h"

#include <cstdio>
#include <map>
#include <memory>

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "llama/device/pages.h"
#include "llama/device/settings.h"

namespace spanstep::llama {
namespace {

/// What a buffer of the host type owns.
struct Memory {
  explicit Memory(std::size_t bytes) : base(map_pages(bytes)), size(bytes) {}
  Memory(const Memory&) = delete;
  ~Memory() { munmap(base, size); }

  std::byte* base;
  std::size_t size;
  Family family;
  std::map<int, Layer> layers;
  ggml_backend_buffer_ptr opaque_buffer;  ///< The same memory, for the layers' tensors.
};

Memory& memory_of(ggml_backend_buffer_t buffer) { return *static_cast<Memory*>(buffer->context); }

std::byte* address_of(const ggml_tensor* tensor, std::size_t offset) {
  return static_cast<std::byte*>(tensor->data) + offset;
}

ggml_backend_buffer_type host_type;
ggml_backend_buffer_type opaque_type;

ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor) {
  const auto name = cache_named_by(tensor);
  if (!name) return GGML_STATUS_SUCCESS;
  Memory& memory = memory_of(buffer);
  if (tensor->type != GGML_TYPE_F16) {
    memory.family.say_why_not(std::string("its type is ") + ggml_type_name(tensor->type) +
                              "; leave -ctk and -ctv at f16");
    return GGML_STATUS_SUCCESS;
  }
  Layer& layer = memory.layers.try_emplace(name->second, memory.family).first->second;
  layer.add_tensor(name->first, tensor);
  tensor->extra = &layer;
  tensor->buffer = memory.opaque_buffer.get();
  return GGML_STATUS_SUCCESS;
}

void set_tensor(ggml_backend_buffer_t /*buffer*/, ggml_tensor* tensor, const void* data,
                std::size_t offset, std::size_t size) {
  if (Layer* layer = serve_or_give_back(tensor)) {
    layer->write(tensor, offset, {static_cast<const std::byte*>(data), size});
  } else {
    std::memcpy(address_of(tensor, offset), data, size);
  }
}

void get_tensor(ggml_backend_buffer_t /*buffer*/, const ggml_tensor* tensor, void* data,
                std::size_t offset, std::size_t size) {
  if (Layer* layer = serve_or_give_back(tensor)) {
    layer->read(tensor, offset, {static_cast<std::byte*>(data), size});
  } else {
    std::memcpy(data, address_of(tensor, offset), size);
  }
}

void fill_tensor(ggml_backend_buffer_t buffer, ggml_tensor* tensor, std::uint8_t value,
                 std::size_t offset, std::size_t size) {
  set_tensor(buffer, tensor, std::vector(size, value).data(), offset, size);
}

/// Where this returns false, ggml copies by `get_tensor` and `set_tensor`.
bool copy_tensor(ggml_backend_buffer_t /*buffer*/, const ggml_tensor* from, ggml_tensor* to) {
  Layer* layer = serve_or_give_back(to);
  return layer != nullptr && layer->copy_stream(from, to);
}

void clear(ggml_backend_buffer_t buffer, std::uint8_t value) {
  Memory& memory = memory_of(buffer);
  map_pages(memory.size, memory.base);
  if (value != 0) std::memset(memory.base, value, memory.size);
  for (auto& [number, layer] : memory.layers) layer.clear();
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t /*type*/, std::size_t size) try {
  auto memory = std::make_unique<Memory>(size);
  memory->family.bits = bits_from_environment();
  // llama-server keeps at most 8 GiB of saved rows by default.
  memory->family.kept_contexts = std::min(8.0, 0x1p33 / static_cast<double>(size));
  ggml_backend_buffer_i calls = {};
  calls.get_base = [](ggml_backend_buffer_t buffer) -> void* { return memory_of(buffer).base; };
  calls.memset_tensor = fill_tensor;
  calls.set_tensor = set_tensor;
  calls.get_tensor = get_tensor;
  calls.cpy_tensor = copy_tensor;
  calls.clear = clear;
  memory->opaque_buffer.reset(ggml_backend_buffer_init(&opaque_type, calls, memory.get(), size));
  // Only the plain buffer takes new tensors, and frees the memory.
  calls.init_tensor = init_tensor;
  calls.free_buffer = [](ggml_backend_buffer_t buffer) { delete &memory_of(buffer); };
  memory->family.plain_buffer = ggml_backend_buffer_init(&host_type, calls, memory.get(), size);
  return memory.release()->family.plain_buffer;
} catch (const std::exception& error) {
  say(GGML_LOG_LEVEL_ERROR, error.what());
  return nullptr;
}

}  // namespace

ggml_backend_buffer_type_t host_buffer_type(ggml_backend_dev_t device) {
  static ggml_backend_buffer_type_t type = [&] {
    opaque_type.device = device;
    opaque_type.iface.get_name = [](ggml_backend_buffer_type_t) { return "SPANSTEP"; };
    opaque_type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return std::size_t{64}; };
    // llama.cpp asks the opaque type for memory when it keeps a state on the device.
    opaque_type.iface.alloc_buffer = allocate;
    host_type = opaque_type;
    host_type.iface.is_host = [](ggml_backend_buffer_type_t) { return true; };
    return &host_type;
  }();
  return type;
}

bool is_own(ggml_backend_buffer_type_t type) { return type == &host_type || type == &opaque_type; }

Layer* layer_of(const ggml_tensor* tensor) {
  if (tensor == nullptr) return nullptr;
  const ggml_tensor* root = root_of(tensor);
  const bool is_opaque = root->buffer != nullptr && root->buffer->buft == &opaque_type;
  return is_opaque ? static_cast<Layer*>(root->extra) : nullptr;
}

Layer* serve_or_give_back(const ggml_tensor* tensor) {
  Layer* layer = layer_of(tensor);
  if (layer == nullptr || layer->is_served()) return layer;
  layer->give_back("the model does not read it by flash attention");
  return nullptr;
}

std::optional<std::pair<Side, int>> cache_named_by(const ggml_tensor* tensor) {
  char side = 0;
  int number = 0;
  if (tensor->op != GGML_OP_NONE || tensor->view_src != nullptr ||
      std::sscanf(tensor->name, "cache_%c_l%d", &side, &number) != 2 ||
      (side != 'k' && side != 'v'))
    return {};
  return std::pair(side == 'k' ? kKeys : kValues, number);
}

}  // namespace spanstep::llama
