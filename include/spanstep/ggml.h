// Trains the parameters of any ggml graph on the CPU. Header-only, on the host's own ggml.
#pragma once

#include <ggml-backend.h>
#include <ggml.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "spanstep/optimizer.h"

namespace spanstep::ggml {

/// ggml lists axes innermost first, with strides in bytes. Its outer axes of 1 are left out.
inline Array array(const ggml_tensor* tensor) {
  const auto refuse = [&](const std::string& why) {
    throw Error(ErrorCode::invalid_argument,
                "ggml tensor \"" + std::string(tensor->name) + "\": " + why);
  };
  if (tensor->buffer != nullptr && !ggml_backend_buffer_is_host(tensor->buffer))
    refuse("it is not in the CPU's memory");
  Array result;
  if (tensor->type == GGML_TYPE_F16) {
    result.dtype = DType::f16;
  } else if (tensor->type == GGML_TYPE_BF16) {
    result.dtype = DType::bf16;
  } else if (tensor->type != GGML_TYPE_F32) {
    refuse(std::string("its type is ") + ggml_type_name(tensor->type) +
           ", but must be f32, f16 or bf16");
  }
  result.data = tensor->data;
  result.rank = ggml_n_dims(tensor);
  for (int axis = 0; axis < result.rank; ++axis) {
    result.shape[result.rank - 1 - axis] = tensor->ne[axis];
    result.strides[result.rank - 1 - axis] =
        static_cast<std::int64_t>(tensor->nb[axis]) / size_of(result.dtype);
  }
  return result;
}

/// Runs an optimizer's tasks on the threads of a CPU backend, so that no second pool competes with
/// them. Step only while the backend is idle.
class Threads final : public Executor {
 public:
  /// `count` is the number that the backend was given.
  Threads(ggml_backend_t cpu, int count)
      : cpu_(cpu),
        count_(count),
        context_(ggml_init({ggml_graph_overhead_custom(4, false) + 4 * ggml_tensor_overhead() + 256,
                            nullptr, false}),
                 ggml_free),
        graph_(ggml_new_graph_custom(context_.get(), 4, false)) {
    ggml_tensor* unused = ggml_new_tensor_1d(context_.get(), GGML_TYPE_F32, 1);
    ggml_build_forward_expand(
        graph_, ggml_map_custom1_inplace(context_.get(), unused, work, GGML_N_TASKS_MAX, this));
  }

  [[nodiscard]] int workers() const override { return count_; }

  void run(std::int64_t task_count, TaskFunction function, void* context) override {
    phase_ = {task_count, function, context};
    next_ = 0;
    ggml_backend_graph_compute(cpu_, graph_);
    work(nullptr, nullptr, 0, 1, this);  // Whatever is left, if the backend was told to abort.
  }

 private:
  static void work(ggml_tensor* /*out*/, const ggml_tensor* /*in*/, int thread, int /*threads*/,
                   void* data) {
    auto& self = *static_cast<Threads*>(data);
    if (thread >= self.count_) return;
    for (std::int64_t task = self.next_++; task < self.phase_.tasks; task = self.next_++)
      self.phase_.function(self.phase_.context, task, thread);
  }

  struct Phase {
    std::int64_t tasks;
    TaskFunction function;
    void* context;
  };

  ggml_backend_t cpu_;
  int count_;
  std::unique_ptr<ggml_context, decltype(&ggml_free)> context_;
  ggml_cgraph* graph_;
  Phase phase_ = {};
  std::atomic<std::int64_t> next_ = 0;
};

/// Binds the parameters' present memory and gradients, by their names. `add` does it too; call it
/// again after the graph has been allocated or rebuilt. Registered parameters that it lacks keep
/// their bindings.
inline void bind(Optimizer& optimizer, ggml_cgraph* graph) {
  for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
    const ggml_tensor* node = ggml_graph_node(graph, i);
    if ((node->flags & GGML_TENSOR_FLAG_PARAM) == 0) continue;
    const std::optional<ParamId> param = optimizer.find(node->name);
    if (!param)
      throw Error(ErrorCode::invalid_argument,
                  "the ggml parameter \"" + std::string(node->name) + "\" has not been added");
    const ggml_tensor* gradient = ggml_graph_get_grad(graph, node);
    optimizer.set_weights_array(*param, array(node));
    optimizer.set_grad_array(
        *param, gradient == nullptr || gradient->data == nullptr ? Array() : array(gradient));
  }
}

/// Registers all parameters of a graph that has its backward pass, and marks their gradients as
/// outputs, so that an allocator keeps them. The partner takes what is no matrix, tables that
/// `ggml_get_rows` reads, and what `to_partner` picks, as it should the output head. What has more
/// axes is a stack if a product takes it, and else a convolution.
inline void add(Optimizer& optimizer, RecipeGroups groups, ggml_cgraph* graph,
                const std::function<bool(const ggml_tensor*)>& to_partner = {}) {
  const std::span<ggml_tensor*> nodes(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph));
  for (const ggml_tensor* node : nodes) {
    if ((node->flags & GGML_TENSOR_FLAG_PARAM) == 0) continue;
    bool is_table = false;
    int least_rank = 2;  // A kernel with one output channel has lost that axis.
    bool is_factor = false;
    for (const ggml_tensor* user : nodes) {
      is_table |= user->src[0] == node && user->op == GGML_OP_GET_ROWS;
      if (user->src[0] == node && user->op == GGML_OP_IM2COL)
        least_rank = user->op_params[6] == 1 ? 4 : 3;
      is_factor |=
          user->src[0] == node && (user->op == GGML_OP_MUL_MAT || user->op == GGML_OP_MUL_MAT_ID);
    }
    const Array weights = array(node);
    Axes axes;
    while (is_factor && axes.fan_out[0] < weights.rank - 2) axes.stack.push_back(axes.fan_out[0]++);
    const std::int64_t rows = weights.shape[axes.fan_out[0]];
    const std::int64_t columns =
        is_factor ? node->ne[0] : ggml_nelements(node) / std::max<std::int64_t>(rows, 1);
    const Role role = is_table || ggml_nelements(node) == 0 ? Role::partner : Role::by_shape;
    const bool is_hidden =
        internal::takes_matrix_rule({role, weights.rank, least_rank, rows, columns}) &&
        !(to_partner && to_partner(node));
    optimizer.add_array(is_hidden ? groups.matrix : groups.partner, node->name, weights, axes);
    // A gradient may be a view, whose memory is another tensor's.
    for (ggml_tensor* kept = ggml_graph_get_grad(graph, node); kept != nullptr;
         kept = kept->view_src)
      ggml_set_output(kept);
  }
  bind(optimizer, graph);
}

}  // namespace spanstep::ggml
