// Trains the parameters of any ggml graph on the CPU. Header-only, on the host's own ggml.
#pragma once

#include <ggml-backend.h>
#include <ggml.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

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

namespace detail {

[[noreturn]] inline void refuse(const ggml_tensor* parameter, const std::string& why) {
  throw Error(ErrorCode::invalid_argument,
              "the ggml parameter \"" + std::string(parameter->name) + "\" " + why);
}

inline std::span<ggml_tensor*> nodes_of(ggml_cgraph* graph) {
  return {ggml_graph_nodes(graph), static_cast<std::size_t>(ggml_graph_n_nodes(graph))};
}

inline std::vector<ggml_tensor*> parameters_of(ggml_cgraph* graph) {
  std::vector<ggml_tensor*> parameters;
  std::ranges::copy_if(
      nodes_of(graph), std::back_inserter(parameters),
      [](const ggml_tensor* node) { return (node->flags & GGML_TENSOR_FLAG_PARAM) != 0; });
  return parameters;
}

/// The tensor whose memory this is.
inline const ggml_tensor* owner_of(const ggml_tensor* tensor) {
  return tensor == nullptr || tensor->view_src == nullptr ? tensor : tensor->view_src;
}

/// Throws if an allocator has given a gradient's memory to a later node.
inline void check_gradients_last(ggml_cgraph* graph) {
  std::map<const ggml_tensor*, const ggml_tensor*> parameter_of;
  for (ggml_tensor* parameter : parameters_of(graph))
    parameter_of[owner_of(ggml_graph_get_grad(graph, parameter))] = parameter;
  std::map<const char*, const ggml_tensor*> computed;  // Gradients, by where they end.
  for (const ggml_tensor* node : nodes_of(graph)) {
    const auto* start = static_cast<const char*>(node->data);
    if (start == nullptr || node->view_src != nullptr || ggml_is_empty(node)) continue;
    const char* end = start + ggml_nbytes(node);
    const auto hit = computed.upper_bound(start);
    if (hit != computed.end() && std::less<const void*>()(hit->second->data, end)) {
      refuse(parameter_of[hit->second],
             "has a gradient that the graph overwrites; call spanstep::ggml::keep_gradients before "
             "the graph is allocated or reserved");
    }
    if (parameter_of.contains(node)) computed[end] = node;
  }
}

/// Whether a matrix is added to activations, as a table of positions is. A sum that is then the
/// left factor of a product is a matrix of weights.
inline bool is_added(const ggml_tensor* parameter, std::span<ggml_tensor*> nodes) {
  const auto reads = [&](const ggml_tensor* source) {
    if (source != nullptr && source->op == GGML_OP_REPEAT) source = source->src[0];
    return source != nullptr && (source == parameter || source->view_src == parameter);
  };
  const auto sum = std::ranges::find_if(nodes, [&](const ggml_tensor* node) {
    return node->op == GGML_OP_ADD && (reads(node->src[0]) || reads(node->src[1]));
  });
  return sum != nodes.end() && std::ranges::none_of(nodes, [&](const ggml_tensor* node) {
           return node->op == GGML_OP_MUL_MAT && (node->src[0] == *sum || reads(node->src[0]));
         });
}

/// None until the graph is allocated.
inline Array gradient_of(ggml_cgraph* graph, const ggml_tensor* parameter) {
  const ggml_tensor* gradient = ggml_graph_get_grad(graph, parameter);
  return gradient == nullptr || gradient->data == nullptr ? Array() : array(gradient);
}

inline NewParam declare(RecipeGroups groups, ggml_cgraph* graph, const ggml_tensor* node,
                        bool to_partner) {
  const std::span<ggml_tensor*> nodes = nodes_of(graph);
  to_partner |= is_added(node, nodes);
  bool is_factor = false;
  for (const ggml_tensor* user : nodes) {
    if (user->src[0] != node) continue;
    to_partner |= user->op == GGML_OP_GET_ROWS;
    // A kernel with one output channel is one row, but ggml drops that axis.
    to_partner |=
        user->op == GGML_OP_IM2COL && ggml_n_dims(node) < (user->op_params[6] == 1 ? 4 : 3);
    is_factor |= user->op == GGML_OP_MUL_MAT || user->op == GGML_OP_MUL_MAT_ID;
  }
  const Array weights = array(node);
  Axes axes;
  while (is_factor && axes.fan_out[0] < weights.rank - 2) axes.stack.push_back(axes.fan_out[0]++);
  return {.group = to_partner ? groups.partner : groups.matrix,
          .name = node->name,
          .weights = weights,
          .axes = axes,
          .gradient = gradient_of(graph, node),
          .partner = groups.partner};
}

}  // namespace detail

/// Marks the parameters' gradients as outputs, so that an allocator does not reuse their memory.
/// Call it on every graph that you build, after its backward pass and before it is allocated.
inline void keep_gradients(ggml_cgraph* graph) {
  for (const ggml_tensor* parameter : detail::parameters_of(graph)) {
    // A gradient may be a view, whose memory is another tensor's.
    for (ggml_tensor* kept = ggml_graph_get_grad(graph, parameter); kept != nullptr;
         kept = kept->view_src)
      ggml_set_output(kept);
  }
}

/// Binds the parameters' present memory and gradients, by their names. Call it after the graph has
/// been allocated or rebuilt. The first call after a step unbinds the gradients of all earlier
/// graphs, so a parameter that this one lacks stands still. To step several graphs together, bind
/// each.
inline void bind(Optimizer& optimizer, ggml_cgraph* graph) {
  std::vector<std::pair<ParamId, const ggml_tensor*>> found;
  for (const ggml_tensor* parameter : detail::parameters_of(graph)) {
    const std::optional<ParamId> id = optimizer.find(parameter->name);
    if (!id) detail::refuse(parameter, "has not been added");
    found.emplace_back(*id, parameter);
  }
  detail::check_gradients_last(graph);
  for (const auto& [id, parameter] : found) optimizer.set_weights_array(id, array(parameter));
  optimizer.recall_grads();
  for (const auto& [id, parameter] : found)
    optimizer.lend_grad(id, detail::gradient_of(graph, parameter));
}

/// Registers all parameters of a graph that has its backward pass, binds them, and calls
/// `keep_gradients`. The partner takes what is no matrix, tables that are looked up or added, and
/// what `to_partner` picks, as it should the output head. What has more axes is a stack if a
/// product takes it, and else a convolution.
inline void add(Optimizer& optimizer, RecipeGroups groups, ggml_cgraph* graph,
                const std::function<bool(const ggml_tensor*)>& to_partner = {}) {
  const std::vector<ggml_tensor*> parameters = detail::parameters_of(graph);
  if (std::ranges::none_of(parameters, [&](const ggml_tensor* parameter) {
        return ggml_graph_get_grad(graph, parameter) != nullptr;
      })) {
    throw Error(ErrorCode::invalid_argument,
                "the ggml graph has no parameter with a gradient; call ggml_set_param and "
                "ggml_build_backward_expand first");
  }
  detail::check_gradients_last(graph);
  std::vector<NewParam> declared;
  declared.reserve(parameters.size());
  for (const ggml_tensor* parameter : parameters)
    declared.push_back(
        detail::declare(groups, graph, parameter, to_partner && to_partner(parameter)));
  const std::vector<ParamId> ids = optimizer.add_all(declared);
  for (std::size_t i = 0; i < ids.size(); ++i) optimizer.lend_grad(ids[i], declared[i].gradient);
  keep_gradients(graph);
}

}  // namespace spanstep::ggml
