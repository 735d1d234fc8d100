// ggml does the forward and backward pass and owns the moments. spanstep is a custom operation
// that ggml's own threads call, with no barrier between them.
#include <ggml-backend.h>
#include <ggml.h>
#include <spanstep/spanstep.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include "fashion_mnist.h"

namespace {

constexpr int kThreads = 2;

/// ggml lists axes innermost first, with strides in bytes.
spanstep::View view_of(const ggml_tensor* t) {
  const auto stride = [&](int axis) {
    return static_cast<std::int64_t>(t->nb[axis] / sizeof(float));
  };
  return spanstep::strided(static_cast<float*>(t->data), 2, {t->ne[1], t->ne[0]},
                           {stride(1), stride(0)});
}

struct StepOperation {
  StepOperation(ggml_context* context, const spanstep::Rule& wanted, ggml_tensor* weights)
      : rule(wanted), state(rule, view_of(weights)) {
    for (auto& [name, view] : state.tensors())
      view = view_of(ggml_set_zero(ggml_dup_tensor(context, weights)));
    scratch.assign(kThreads,
                   std::vector<std::byte>(scratch_bytes(rule, view_of(weights), {.threads = 1})));
  }

  static void run(ggml_tensor* weights, const ggml_tensor* /*same*/, const ggml_tensor* gradient,
                  int thread, int threads, void* data) noexcept {
    auto& op = *static_cast<StepOperation*>(data);
    static_cast<void>(update(op.rule, view_of(weights), view_of(gradient), op.state,
                             op.scratch[thread], op.step,
                             {.lr_scale = op.lr_scale,
                              .check_finite = false,
                              .threads = 1,
                              .part = thread,
                              .parts = threads}));
  }

  spanstep::Rule rule;
  spanstep::State state;
  std::vector<std::vector<std::byte>> scratch;
  std::int64_t step = 0;
  double lr_scale = 1;
};

/// With no rule for the hidden matrices, ggml's own AdamW steps everything.
bool train(const char* name, const std::optional<spanstep::Rule>& hidden, ggml_backend_t cpu,
           const Images& images, const Images& test, std::vector<float>& losses) {
  ggml_context* context = ggml_init({64 << 20, nullptr, false});
  ggml_tensor* input = ggml_new_tensor_2d(context, GGML_TYPE_F32, kPixels, kBatch);
  ggml_tensor* wanted = ggml_new_tensor_2d(context, GGML_TYPE_F32, kClasses, kBatch);
  std::vector<ggml_tensor*> parameters;
  ggml_tensor* scores = input;
  for (int l = 0; l < kLayers; ++l) {
    ggml_tensor* matrix = ggml_new_tensor_2d(context, GGML_TYPE_F32, kWidths[l], kWidths[l + 1]);
    ggml_tensor* bias = ggml_set_zero(ggml_new_tensor_1d(context, GGML_TYPE_F32, kWidths[l + 1]));
    first_weights(ggml_get_data_f32(matrix), l);
    for (ggml_tensor* tensor : {matrix, bias}) ggml_set_param(parameters.emplace_back(tensor));
    scores = ggml_add(
        context, ggml_mul_mat(context, matrix, l > 0 ? ggml_relu(context, scores) : scores), bias);
  }
  ggml_tensor* loss = ggml_cross_entropy_loss(context, scores, wanted);
  ggml_set_loss(loss);
  ggml_cgraph* learn = ggml_new_graph_custom(context, GGML_DEFAULT_GRAPH_SIZE, true);
  ggml_build_forward_expand(learn, loss);
  ggml_build_backward_expand(context, learn, nullptr);
  ggml_graph_reset(learn);

  // A graph of its own, so that it can be timed. Its gradients are aliases without a history.
  ggml_cgraph* step_graph = ggml_new_graph(context);
  ggml_tensor* adam = ggml_new_tensor_1d(context, GGML_TYPE_F32, 7);
  std::deque<StepOperation> operations;
  for (ggml_tensor* weights : parameters) {
    ggml_tensor* gradient = ggml_dup_tensor(context, weights);
    gradient->data = ggml_graph_get_grad(learn, weights)->data;
    const auto zeros = [&] { return ggml_set_zero(ggml_dup_tensor(context, weights)); };
    if (hidden)
      operations.emplace_back(context, weights->ne[1] == kHidden ? *hidden : spanstep::AdamW{},
                              weights);
    ggml_build_forward_expand(
        step_graph, hidden
                        ? ggml_map_custom2_inplace(context, weights, gradient, StepOperation::run,
                                                   kThreads, &operations.back())
                        : ggml_opt_step_adamw(context, weights, gradient, zeros(), zeros(), adam));
  }

  const auto run_batch = [&](const Images& from, int first) {
    std::copy_n(from.pixels + first * kPixels, kBatch * kPixels, ggml_get_data_f32(input));
    float* one_hot = ggml_get_data_f32(ggml_set_zero(wanted));
    for (int i = 0; i < kBatch; ++i)
      one_hot[i * kClasses + static_cast<int>(from.labels[first + i])] = 1;
    ggml_backend_graph_compute(cpu, learn);
  };
  const int steps = static_cast<int>(losses.size());
  double spent = 0;
  for (int step = 1; step <= steps; ++step) {
    run_batch(images, (step - 1) % (kTrainImages / kBatch) * kBatch);
    losses[step - 1] = *ggml_get_data_f32(loss);
    const double scale = spanstep::LinearSchedule{.total_steps = steps}(step - 1);
    const std::array scalars = {
        1e-3 * scale, 0.9, 0.999, 1e-8, 0.0, 1 / (1 - pow(0.9, step)), 1 / (1 - pow(0.999, step))};
    std::ranges::copy(scalars, ggml_get_data_f32(adam));
    for (StepOperation& op : operations) std::tie(op.step, op.lr_scale) = std::pair(step, scale);
    spent -= seconds();
    ggml_backend_graph_compute(cpu, step_graph);
    spent += seconds();
  }

  int right = 0;
  for (int i = 0; i < kTestImages; ++i) {
    if (i % kBatch == 0) run_batch(test, i);
    right += best_class(ggml_get_data_f32(scores) + i % kBatch * kClasses) ==
                     static_cast<int>(test.labels[i])
                 ? 1
                 : 0;
  }
  ggml_free(context);
  return report_run(name, right, spent, steps) != 0;
}

}  // namespace

int main(int argc, char** argv) {
  const int steps = step_count(argc, argv);
  const Images images = read_images("train", kTrainImages);
  const Images test = read_images("t10k", kTestImages);
  ggml_backend_load_all();
  ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
  ggml_backend_reg_t module = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
  reinterpret_cast<ggml_backend_set_n_threads_t>(
      ggml_backend_reg_get_proc_address(module, "ggml_backend_set_n_threads"))(cpu, kThreads);

  std::vector<float> theirs(steps);
  std::vector<float> ours(steps);
  const bool good = train("ggml AdamW", {}, cpu, images, test, theirs) &&
                    train("spanstep AdamW", spanstep::AdamW{}, cpu, images, test, ours) &&
                    report_gap(ours.data(), theirs.data(), steps) != 0 &&
                    train("spanstep Muon", spanstep::Muon{}, cpu, images, test, ours) &&
                    train("spanstep RMNP", spanstep::Rmnp{}, cpu, images, test, ours);
  ggml_backend_free(cpu);
  return good ? 0 : 1;
}
