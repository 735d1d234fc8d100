#include "llama/device/fit.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>
#include <utility>

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"

namespace spanstep::llama {
namespace {

static_assert(sizeof(std::size_t) == 8, "a restored row is known by hashes of 64 bits");

/// Stands in for any of ggml's tables of functions, whatever its layout is in the host. Each word
/// is a function that notes its own offset, so a call or a read by the host shows where it looks.
class Probe {
 public:
  template <class Table>
  Table* as() {
    return reinterpret_cast<Table*>(words_.data());
  }
  /// Whether the host has just called the word at this offset.
  static bool called(std::size_t offset) { return std::exchange(last_offset, -1) == offset; }
  /// Whether the host has read `pointer` from the word at this offset.
  bool read(const void* pointer, std::size_t offset) const {
    return pointer == reinterpret_cast<const void*>(words_[offset / sizeof(void*)]);
  }

 private:
  using Words = std::array<void* (*)(), 64>;

  template <std::size_t kIndex>
  static void* note() {
    last_offset = kIndex * sizeof(void*);
    return nullptr;
  }
  template <std::size_t... kIndex>
  static Words words_for(std::index_sequence<kIndex...> /*indices*/) {
    return {note<kIndex>...};
  }

  static inline thread_local std::size_t last_offset = -1;
  Words words_ = words_for(std::make_index_sequence<64>());
};

/// Of each table, the last function that the plugin fills in, and the field after the functions.
bool tables_fit() {
  Probe probe;
  auto* type = probe.as<ggml_backend_buffer_type>();
  auto* buffer = probe.as<ggml_backend_buffer>();
  auto* backend = probe.as<ggml_backend>();
  auto* device = probe.as<ggml_backend_device>();
  std::array<std::uint8_t, 512> properties;
  properties.fill(1);  // The host clears as many bytes as its own struct has.
  return probe.read(ggml_backend_buft_get_device(type),
                    offsetof(ggml_backend_buffer_type, device)) &&
         probe.read(ggml_backend_buffer_get_type(buffer), offsetof(ggml_backend_buffer, buft)) &&
         probe.read(ggml_backend_get_device(backend), offsetof(ggml_backend, device)) &&
         probe.read(ggml_backend_dev_backend_reg(device), offsetof(ggml_backend_device, reg)) &&
         (ggml_backend_buft_is_host(type),
          Probe::called(offsetof(ggml_backend_buffer_type, iface.is_host))) &&
         (ggml_backend_buffer_clear(buffer, 0),
          Probe::called(offsetof(ggml_backend_buffer, iface.clear))) &&
         (ggml_backend_graph_compute_async(backend, nullptr),
          Probe::called(offsetof(ggml_backend, iface.graph_compute))) &&
         (ggml_backend_dev_supports_buft(device, type),
          Probe::called(offsetof(ggml_backend_device, iface.supports_buft))) &&
         (ggml_backend_dev_get_props(device,
                                     reinterpret_cast<ggml_backend_dev_props*>(&properties)),
          std::ranges::count(properties, 0) == sizeof(ggml_backend_dev_props));
}

/// The operations stand in one list. These ascend in short steps, so none is past the host's last.
bool operations_fit() {
  constexpr std::pair<ggml_op, std::string_view> kNames[] = {
      {GGML_OP_MUL_MAT, "MUL_MAT"},
      {GGML_OP_VIEW, "VIEW"},
      {GGML_OP_SET_ROWS, "SET_ROWS"},
      {GGML_OP_ROPE, "ROPE"},
      {GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT"},
      {GGML_OP_UNARY, "UNARY"}};
  return std::ranges::all_of(kNames, [](auto op) { return ggml_op_name(op.first) == op.second; });
}

/// The host makes a node, whose fields must be where the plugin looks for them.
bool tensors_fit() {
  const ggml_context_ptr context(
      ggml_init({ggml_graph_overhead() + 2 * ggml_tensor_overhead(), nullptr, true}));
  ggml_tensor* whole = ggml_new_tensor_2d(context.get(), GGML_TYPE_F16, 3, 5);
  ggml_tensor* view = ggml_view_1d(context.get(), whole, 2, 6);
  ggml_build_forward_expand(ggml_new_graph(context.get()), view);
  return whole->ne[1] == 5 && whole->nb[1] == 6 && view->op == GGML_OP_VIEW &&
         view->src[0] == whole && view->view_src == whole && view->view_offs == 6 &&
         ggml_get_name(view) == view->name && (view->flags & GGML_TENSOR_FLAG_COMPUTE) != 0;
}

}  // namespace

const char* misfit_of_host() {
  if (!tables_fit()) return "its tables of functions differ";
  if (!operations_fit()) return "its operations have other numbers";
  if (!tensors_fit()) return "its tensors differ";
  ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
  if (cpu != nullptr && cpu->api_version != GGML_BACKEND_API_VERSION)
    return "its interface has another version";
  return nullptr;
}

}  // namespace spanstep::llama
