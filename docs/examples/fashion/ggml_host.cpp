// ggml does the forward and backward pass, and spanstep steps its parameters on ggml's own threads.
#include <spanstep/ggml.h>
#include <spanstep/schedule.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "fashion_mnist.h"

namespace {

constexpr int kThreads = 2;
constexpr int kNodes = 256;

/// One of two models. Its weights stay, and its graph is built anew for each batch.
struct Model {
  Model(bool mlp, ggml_backend_t cpu)
      : is_mlp(mlp),
        scheduler(ggml_backend_sched_new(&cpu, nullptr, 1, kNodes, false, false)),
        memory(ggml_tallocr_new(ggml_backend_alloc_buffer(cpu, 64 << 20))) {
    build();
  }
  Model(const Model&) = delete;
  ~Model() {
    ggml_backend_sched_free(scheduler);
    ggml_backend_buffer_free(memory.buffer);
    ggml_free(context);
    ggml_free(lasting);
  }

  void build() {
    ggml_reset(context);
    scores = is_mlp ? mlp() : mixer();
    loss = ggml_cross_entropy_loss(context, scores, wanted);
    ggml_set_output(scores);
    ggml_set_output(loss);
    ggml_set_loss(loss);
    graph = ggml_new_graph_custom(context, kNodes, true);
    ggml_build_forward_expand(graph, loss);
    ggml_build_backward_expand(context, graph, nullptr);
    spanstep::ggml::keep_gradients(graph);  // Before the scheduler hands out memory.
    ggml_backend_sched_reset(scheduler);
    ggml_backend_sched_alloc_graph(scheduler, graph);
    ggml_graph_reset(graph);
  }

  ggml_tensor* zeros(const std::vector<std::int64_t>& sides) {
    ggml_tensor* tensor =
        ggml_new_tensor(lasting, GGML_TYPE_F32, static_cast<int>(sides.size()), sides.data());
    ggml_tallocr_alloc(&memory, tensor);
    return ggml_set_zero(tensor);
  }

  ggml_tensor* parameter(const std::string& name, const std::vector<std::int64_t>& sides,
                         int seed) {
    if (ggml_tensor* known = ggml_get_tensor(lasting, name.c_str())) return known;
    ggml_tensor* tensor = zeros(sides);
    if (sides.size() > 1)
      fill_uniform(ggml_get_data_f32(tensor), static_cast<int>(ggml_nelements(tensor)),
                   static_cast<int>(sides[0]), seed);
    ggml_set_param(parameters.emplace_back(ggml_set_name(tensor, name.c_str())));
    return tensor;
  }

  ggml_tensor* linear(const std::string& name, ggml_tensor* x, int width, int seed) {
    return ggml_add(context, ggml_mul_mat(context, parameter(name, {x->ne[0], width}, seed), x),
                    parameter(name + ".bias", {width}, 0));
  }

  ggml_tensor* mlp() {
    ggml_tensor* x = ggml_relu(context, linear("first", input, kHidden, 0));
    return linear("head", ggml_relu(context, linear("second", x, kHidden, 1)), kClasses, 2);
  }

  /// Each quarter of the image has a matrix of its own, in a stack.
  ggml_tensor* mixer() {
    ggml_tensor* quarters =
        ggml_permute(context, ggml_reshape_3d(context, input, kPixels / 4, 4, kBatch), 0, 2, 1, 3);
    ggml_tensor* x = ggml_mul_mat(context, parameter("quarters", {kPixels / 4, 24, 4}, 3),
                                  ggml_cont(context, quarters));
    ggml_tensor* sum = ggml_view_2d(context, x, 24, kBatch, x->nb[1], 0);
    for (int quarter = 1; quarter < 4; ++quarter)
      sum = ggml_add(context, sum,
                     ggml_view_2d(context, x, 24, kBatch, x->nb[1], quarter * x->nb[2]));
    return linear("head", ggml_silu(context, sum), kClasses, 4);
  }

  float run(const Images& images, int first) {
    build();
    std::copy_n(images.pixels + first * kPixels, kBatch * kPixels, ggml_get_data_f32(input));
    float* one_hot = ggml_get_data_f32(ggml_set_zero(wanted));
    for (int i = 0; i < kBatch; ++i)
      one_hot[i * kClasses + static_cast<int>(images.labels[first + i])] = 1;
    ggml_backend_sched_graph_compute(scheduler, graph);
    return *ggml_get_data_f32(loss);
  }

  /// ggml's own AdamW, for comparison. It reads the gradients through aliases without a history.
  [[nodiscard]] ggml_cgraph* own_adamw(ggml_tensor* scalars) {
    ggml_cgraph* step = ggml_new_graph(lasting);
    for (ggml_tensor* weights : parameters) {
      const auto like = [&] { return zeros({weights->ne, weights->ne + GGML_MAX_DIMS}); };
      ggml_build_forward_expand(
          step, ggml_opt_step_adamw(lasting, weights, aliases.emplace_back(like()), like(), like(),
                                    scalars));
    }
    return step;
  }

  void point_aliases() const {
    for (std::size_t i = 0; i < parameters.size(); ++i)
      aliases[i]->data = ggml_graph_get_grad(graph, parameters[i])->data;
  }

  bool is_mlp;
  ggml_backend_sched_t scheduler;
  ggml_tallocr memory;  // For all that is `lasting`.
  ggml_context* lasting = ggml_init({1 << 20, nullptr, true});
  ggml_context* context = ggml_init({1 << 20, nullptr, true});  // For the graph alone.
  ggml_tensor* input = zeros({kPixels, kBatch});
  ggml_tensor* wanted = zeros({kClasses, kBatch});
  std::vector<ggml_tensor*> parameters;
  std::vector<ggml_tensor*> aliases;
  ggml_cgraph* graph;
  ggml_tensor* scores;
  ggml_tensor* loss;
};

struct Task {
  ggml_backend_t cpu;
  Images images;
  Images test;
  int steps;
};

/// With no rule for the hidden matrices, ggml's own AdamW steps everything. A run with no name
/// starts halfway, from the `checkpoint` that the last one left. Gives the losses, and exits unless
/// it has learned.
std::vector<float> train(const char* name, bool is_mlp, const std::optional<spanstep::Rule>& hidden,
                         const Task& task, std::vector<std::byte>& checkpoint) {
  Model model(is_mlp, task.cpu);
  spanstep::ggml::Threads threads(task.cpu, kThreads);
  spanstep::Optimizer optimizer({.executor = &threads});
  spanstep::ggml::add(
      optimizer, optimizer.add_groups(hidden.value_or(spanstep::AdamW{}), spanstep::AdamW{}),
      model.graph, [](const ggml_tensor* tensor) { return tensor->ne[1] == kClasses; });
  ggml_tensor* scalars = model.zeros({7});
  ggml_cgraph* own_adamw = model.own_adamw(scalars);

  const int half = task.steps / 2;
  if (name == nullptr) optimizer.load(checkpoint, {.weights = true});
  std::vector<float> losses;
  double spent = 0;
  for (int step = name == nullptr ? half : 0; step < task.steps; ++step) {
    if (step == half) {
      checkpoint.resize(optimizer.checkpoint_bytes({.weights = true}));
      optimizer.save(checkpoint, {.weights = true});
    }
    losses.push_back(model.run(task.images, step % (kTrainImages / kBatch) * kBatch));
    const double scale = spanstep::LinearSchedule{.total_steps = task.steps}(step);
    std::ranges::copy(std::array{1e-3 * scale, 0.9, 0.999, 1e-8, 0.0, 1 / (1 - pow(0.9, step + 1)),
                                 1 / (1 - pow(0.999, step + 1))},
                      ggml_get_data_f32(scalars));
    spent -= seconds();
    if (hidden) {
      spanstep::ggml::bind(optimizer, model.graph);
      optimizer.step({.lr_scale = scale});
    } else {
      model.point_aliases();
      ggml_backend_graph_compute(task.cpu, own_adamw);
    }
    spent += seconds();
  }
  if (name == nullptr) return losses;

  int right = 0;
  for (int i = 0; i < kTestImages; ++i) {
    if (i % kBatch == 0) model.run(task.test, i);
    right += best_class(ggml_get_data_f32(model.scores) + i % kBatch * kClasses) ==
                     static_cast<int>(task.test.labels[i])
                 ? 1
                 : 0;
  }
  if (report_run(name, right, spent, task.steps) == 0) exit(1);
  return losses;
}

}  // namespace

int main(int argc, char** argv) {
  ggml_backend_load_all();
  const Task task = {ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr),
                     read_images("train", kTrainImages), read_images("t10k", kTestImages),
                     step_count(argc, argv)};
  ggml_backend_reg_t module = ggml_backend_dev_backend_reg(ggml_backend_get_device(task.cpu));
  reinterpret_cast<ggml_backend_set_n_threads_t>(
      ggml_backend_reg_get_proc_address(module, "ggml_backend_set_n_threads"))(task.cpu, kThreads);

  bool good = true;
  std::vector<std::byte> checkpoint;
  for (const bool is_mlp : {true, false}) {
    puts(is_mlp ? "An MLP" : "A stack of matrices on the image's quarters");
    const std::vector<float> theirs = train("ggml AdamW", is_mlp, {}, task, checkpoint);
    const std::vector<float> ours =
        train("spanstep AdamW", is_mlp, spanstep::AdamW{}, task, checkpoint);
    good &= report_gap(ours.data(), theirs.data(), task.steps) != 0;
    const std::vector<float> whole =
        train("spanstep Muon", is_mlp, spanstep::Muon{}, task, checkpoint);
    const std::vector<float> resumed = train(nullptr, is_mlp, spanstep::Muon{}, task, checkpoint);
    good &=
        report_resume(std::equal(resumed.rbegin(), resumed.rend(), whole.rbegin()) ? 1 : 0) != 0;
  }
  ggml_backend_free(task.cpu);
  return good ? 0 : 1;
}
