#include "llama/device/backend.h"

#include <atomic>
#include <stdexcept>
#include <utility>

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "llama/device/buffer.h"
#include "llama/device/settings.h"

namespace spanstep::llama {
namespace {

struct Backend : ggml_backend {
  ggml_backend_ptr cpu;  ///< For the nodes that it takes but has no code for.
  int threads = 0;
};

/// Since the last context was made. ggml does not say which context a node belongs to.
std::atomic<bool> has_named_foreign_cache = false;

Backend& own(ggml_backend_t backend) { return *static_cast<Backend*>(backend); }

bool computes_nothing(const ggml_tensor* node) {
  return node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
         node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

bool writes_whole_rows(const ggml_tensor* node) {
  return node->op == GGML_OP_SET_ROWS && node->view_offs == 0 &&
         node->ne[0] == root_of(node)->ne[0] && ggml_is_matrix(node) && ggml_is_contiguous(node) &&
         node->src[0]->type == GGML_TYPE_F32 && node->src[1]->type == GGML_TYPE_I64;
}

/// A context shift: a rotation in place, with a number of positions for every cell.
bool shifts_keys(const ggml_tensor* node) {
  return node->op == GGML_OP_ROPE && node->ne[2] == ggml_nrows(root_of(node)) &&
         ggml_nelements(node->src[1]) == node->ne[2];
}

bool is_in_foreign_buffer(const ggml_tensor* tensor) {
  ggml_backend_buffer_t buffer = root_of(tensor)->buffer;
  return buffer != nullptr && !is_own(buffer->buft);
}

void compute_on_cpu(Backend& backend, ggml_tensor* node) {
  const ggml_context_ptr context(ggml_init({ggml_graph_overhead_custom(1, false), nullptr, true}));
  ggml_cgraph* graph = ggml_new_graph_custom(context.get(), 1, false);
  ggml_graph_add_node(graph, node);
  if (ggml_backend_graph_compute(backend.cpu.get(), graph) != GGML_STATUS_SUCCESS)
    throw std::runtime_error(std::string("the CPU backend failed on ") + node->name);
}

void compute_node(Backend& backend, ggml_tensor* node) {
  const bool attends = node->op == GGML_OP_FLASH_ATTN_EXT;
  Layer* layer = serve_or_give_back(attends ? node->src[1] : node);
  if (layer == nullptr) {
    compute_on_cpu(backend, node);
  } else if (attends) {
    layer->attend(node, backend.threads);
  } else if (node->op == GGML_OP_SET_ROWS) {
    layer->set_rows(node);
  } else {
    layer->shift_keys(node, [&](ggml_tensor* part) { compute_on_cpu(backend, part); });
  }
}

ggml_status compute_graph(ggml_backend_t backend, ggml_cgraph* graph) try {
  for (ggml_tensor* node : std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph))) {
    const bool is_wanted = (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0;
    if (is_wanted && !computes_nothing(node) && !ggml_is_empty(node))
      compute_node(own(backend), node);
  }
  return GGML_STATUS_SUCCESS;
} catch (const std::exception& error) {
  say(GGML_LOG_LEVEL_ERROR, error.what());
  return GGML_STATUS_FAILED;
}

void give_back_layers_of(const ggml_tensor* node) {
  const auto give_back = [&](const ggml_tensor* tensor) {
    Layer* layer = layer_of(tensor);
    if (layer == nullptr) return;
    const bool lacks_flash = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_SET_ROWS;
    layer->give_back(lacks_flash ? "flash attention is off; pass -fa on or flash_attn=True, if the "
                                   "model allows it"
                                 : std::string("the model uses it in ") + ggml_op_desc(node));
  };
  give_back(node);
  std::ranges::for_each(node->src, give_back);
}

void warn_of_foreign_cache(const ggml_tensor* node) {
  if (node->op != GGML_OP_SET_ROWS || !is_in_foreign_buffer(node) || !cache_named_by(root_of(node)))
    return;
  if (has_named_foreign_cache.exchange(true)) return;
  say(GGML_LOG_LEVEL_WARN,
      "llama.cpp keeps its own KV cache for layers that are not on this device; "
      "pass -ngl all or n_gpu_layers=-1, and leave the KV offload on");
}

/// llama.cpp turns a fused operation off if a layer's device does not take it. The device takes
/// these only to prevent that, and hands them to the CPU. Older versions lack some of the names.
bool is_fused(const ggml_tensor* node) {
  if (node->op == GGML_OP_FLASH_ATTN_EXT) return !is_in_foreign_buffer(node->src[1]);
  const std::string_view name = ggml_op_name(node->op);
  return name == "GATED_DELTA_NET" || name == "TOP_K_MASK" || name.starts_with("DSV4_HC_");
}

}  // namespace

bool takes_node(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  if (computes_nothing(node)) return layer_of(node) != nullptr;
  if (layer_of(node) != nullptr && (writes_whole_rows(node) || shifts_keys(node))) return true;
  if (Layer* layer = node->op == GGML_OP_FLASH_ATTN_EXT ? layer_of(node->src[1]) : nullptr) {
    // A sixth input lists the cells to read. llama.cpp tries that once, and then uses a mask alone.
    if (node->src[5] != nullptr) return false;
    if (layer->accept(node)) return true;
  }
  give_back_layers_of(node);
  warn_of_foreign_cache(node);
  return is_fused(node) &&
         ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node);
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const char* /*parameters*/) try {
  for (std::size_t i = 0; i < ggml_backend_dev_count(); ++i) {
    ggml_backend_dev_t other = ggml_backend_dev_get(i);
    const auto type = ggml_backend_dev_type(other);
    if (other != device &&
        (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU))
      say(GGML_LOG_LEVEL_WARN,
          std::string("its layers run on the CPU, and not on ") + ggml_backend_dev_name(other));
  }
  static ggml_guid guid = "spanstep KV dev";
  has_named_foreign_cache = false;
  auto backend = std::make_unique<Backend>();
  backend->cpu.reset(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  if (!backend->cpu) throw std::runtime_error("ggml has no CPU backend");
  backend->guid = &guid;
  backend->device = device;
  backend->iface.get_name = [](ggml_backend_t) { return "SPANSTEP"; };
  backend->iface.free = [](ggml_backend_t done) { delete &own(done); };
  backend->iface.graph_compute = compute_graph;
  return backend.release();
} catch (const std::exception& error) {
  say(GGML_LOG_LEVEL_ERROR, error.what());
  return nullptr;
}

void set_threads(ggml_backend_t backend, int threads) {
  if (std::exchange(own(backend).threads, threads) == threads) return;
  ggml_backend_t cpu = own(backend).cpu.get();
  reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(
      ggml_backend_dev_backend_reg(cpu->device), "ggml_backend_set_n_threads"))(cpu, threads);
}

}  // namespace spanstep::llama
