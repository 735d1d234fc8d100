// How the ggml adapter sorts a graph's parameters, keeps their gradients, and binds them.
#include <spanstep/ggml.h>

#include <cmath>
#include <cstdio>

namespace {

using namespace spanstep;
using Context = std::unique_ptr<ggml_context, decltype(&ggml_free)>;
using Allocator = std::unique_ptr<ggml_gallocr, decltype(&ggml_gallocr_free)>;

int failures = 0;

void check(const char* claim, bool holds) {
  std::printf("%s: %s\n", holds ? "holds" : "FAILS", claim);
  failures += holds ? 0 : 1;
}

template <class Call>
bool refuses(const char* cause, Call call) {
  try {
    call();
  } catch (const Error& error) {
    return std::string_view(error.what()).find(cause) != std::string_view::npos;
  }
  return false;
}

Context new_context(bool has_memory) {
  return {ggml_init({1 << 22, nullptr, !has_memory}), ggml_free};
}

ggml_tensor* new_parameter(ggml_context* c, const std::string& name,
                           const std::vector<std::int64_t>& sides) {
  ggml_tensor* tensor =
      ggml_new_tensor(c, GGML_TYPE_F32, static_cast<int>(sides.size()), sides.data());
  ggml_set_param(ggml_set_name(tensor, name.c_str()));
  return tensor;
}

ggml_cgraph* graph_of(ggml_context* c, ggml_tensor* x, bool has_backward = true) {
  ggml_tensor* loss = ggml_sum(c, x);
  ggml_set_loss(loss);
  ggml_cgraph* graph = ggml_new_graph_custom(c, 512, true);
  ggml_build_forward_expand(graph, loss);
  if (!has_backward) return graph;
  // The loss's gradient is where the backward pass starts. Here it is a 1 that no allocator owns.
  static float one = 1;
  ggml_build_backward_expand(c, graph, nullptr);
  ggml_graph_get_grad(graph, loss)->data = &one;
  return graph;
}

void check_sorting() {
  const Context context = new_context(false);
  ggml_context* c = context.get();
  const auto parameter = [&](const char* name, const std::vector<std::int64_t>& sides) {
    return new_parameter(c, name, sides);
  };
  ggml_tensor* shift = parameter("shift", {6, 24});
  ggml_tensor* x =
      ggml_get_rows(c, parameter("table", {6, 50}), ggml_new_tensor_1d(c, GGML_TYPE_I32, 24));
  ggml_tensor* adapted =
      ggml_add(c, ggml_new_tensor_2d(c, GGML_TYPE_F32, 6, 6), parameter("delta", {6, 6}));
  x = ggml_reshape_3d(c, ggml_add(c, ggml_mul_mat(c, adapted, x), shift), 6, 6, 4);
  x = ggml_mul_mat(c, parameter("experts", {6, 6, 4}), x);
  x = ggml_conv_2d(c, parameter("kernel", {3, 3, 4, 2}), x, 1, 1, 0, 0, 1, 1);
  x = ggml_conv_2d(c, parameter("one channel", {3, 3, 2, 1}), x, 1, 1, 0, 0, 1, 1);
  ggml_cgraph* graph = graph_of(c, x);

  Optimizer optimizer;
  const RecipeGroups groups = optimizer.add_groups(Muon{}, AdamW{});
  ggml::add(optimizer, groups, graph);
  const auto id = [&](const char* name) { return optimizer.find(name).value_or(ParamId(-1)); };
  const auto sides = [&](const char* name) {
    return optimizer.state(id(name))["momentum_buffer"].shape;
  };
  const ggml_tensor* behind = ggml_graph_get_grad(graph, shift)->view_src;
  check("tables take the partner", optimizer.group(id("table")) == groups.partner &&
                                       optimizer.group(id("shift")) == groups.partner);
  check("what is added to weights is weights", optimizer.group(id("delta")) == groups.matrix);
  check("one output channel takes the partner",
        optimizer.group(id("one channel")) == groups.partner);
  check("a kernel is one matrix", sides("kernel") == Extents{2, 36});
  check("experts are a stack", sides("experts") == Extents{4, 6, 6});
  check("the memory behind a view is kept",
        behind != nullptr && (behind->flags & GGML_TENSOR_FLAG_OUTPUT) != 0);
}

void check_refusals() {
  const Context context = new_context(true);
  ggml_context* c = context.get();
  Optimizer optimizer;
  const RecipeGroups groups = optimizer.add_groups(Muon{}, AdamW{});
  ggml_tensor* x = ggml_mul(c, new_parameter(c, "first", {4}), new_parameter(c, "twin", {4}));
  check("a graph needs its backward pass", refuses("ggml_build_backward_expand", [&] {
          ggml::add(optimizer, groups, graph_of(c, x, false));
        }));
  x = ggml_mul(c, x, new_parameter(c, "twin", {4}));
  check("a refused graph leaves nothing registered",
        refuses("twin", [&] { ggml::add(optimizer, groups, graph_of(c, x)); }) &&
            optimizer.param_count() == 0);
}

/// A residual network at batch 1, whose graph is built anew for each step.
class Residual {
 public:
  Residual() {
    for (int layer = 0; layer < 4; ++layer) {
      const std::string name = std::to_string(layer);
      tensors_.push_back(new_parameter(weights_.get(), name + ".weight", {16, 16}));
      tensors_.push_back(new_parameter(weights_.get(), name + ".bias", {16}));
    }
    tensors_.push_back(ggml_new_tensor_1d(weights_.get(), GGML_TYPE_F32, 16));
    float angle = 0;
    for (ggml_tensor* tensor : tensors_) {
      std::generate_n(ggml_get_data_f32(tensor), ggml_nelements(tensor),
                      [&] { return std::sin(angle += 2.4F) / 8; });
    }
  }

  /// Without an allocator, every tensor has memory of its own.
  std::vector<float> train(ggml_backend_t cpu, ggml_gallocr_t allocator, bool keeps) {
    Optimizer optimizer;
    const GroupId group = optimizer.add_group(Sgd{.lr = 1e-3});
    for (int step = 0; step < 20; ++step) {
      const Context context = new_context(allocator == nullptr);
      ggml_context* c = context.get();
      ggml_tensor* x = tensors_.back();
      for (std::size_t i = 0; i + 1 < tensors_.size(); i += 2)
        x = ggml_add(c, x,
                     ggml_add(c, ggml_mul_mat(c, tensors_[i], ggml_silu(c, x)), tensors_[i + 1]));
      ggml_cgraph* graph = graph_of(c, ggml_sqr(c, x));
      if (step == 0) {
        ggml::add(optimizer, {group, group}, graph);
        continue;
      }
      if (keeps) ggml::keep_gradients(graph);
      if (allocator != nullptr) ggml_gallocr_alloc_graph(allocator, graph);
      ggml::bind(optimizer, graph);
      ggml_backend_graph_compute(cpu, graph);
      optimizer.step();
    }
    std::vector<float> values;
    for (const ggml_tensor* tensor : tensors_)
      std::copy_n(ggml_get_data_f32(tensor), ggml_nelements(tensor), std::back_inserter(values));
    return values;
  }

 private:
  Context weights_ = new_context(true);
  std::vector<ggml_tensor*> tensors_;
};

Allocator new_allocator(ggml_backend_t cpu) {
  return {ggml_gallocr_new(ggml_backend_get_default_buffer_type(cpu)), ggml_gallocr_free};
}

void check_rebuilding(ggml_backend_t cpu) {
  const auto allocated = [&](bool keeps) {
    return Residual().train(cpu, new_allocator(cpu).get(), keeps);
  };
  check("rebuilt graphs train rightly after keep_gradients",
        allocated(true) == Residual().train(cpu, nullptr, false));
  check("and are refused without it", refuses("keep_gradients", [&] { allocated(false); }));
}

/// Two weights start at 0. A graph takes any of them, and gives each a gradient of 3.
void check_dropping(ggml_backend_t cpu) {
  const Context lasting = new_context(true);
  ggml_tensor* left = ggml_set_zero(new_parameter(lasting.get(), "left", {1}));
  ggml_tensor* right = ggml_set_zero(new_parameter(lasting.get(), "right", {1}));
  Optimizer optimizer;
  const GroupId group = optimizer.add_group(Sgd{.lr = 1});

  const Context context = new_context(false);
  ggml_context* c = context.get();
  const auto computed = [&](const Allocator& allocator, ggml_tensor* x) {
    ggml_cgraph* graph = graph_of(c, ggml_scale(c, x, 3));
    ggml::keep_gradients(graph);
    ggml_gallocr_alloc_graph(allocator.get(), graph);
    ggml_backend_graph_compute(cpu, graph);
    return graph;
  };
  const auto steps_to = [&](float new_left, float new_right) {
    optimizer.step();
    return *ggml_get_data_f32(left) == new_left && *ggml_get_data_f32(right) == new_right;
  };
  const Allocator first = new_allocator(cpu);
  const Allocator second = new_allocator(cpu);

  ggml::add(optimizer, {group, group}, computed(first, ggml_add(c, left, right)));
  check("one graph steps both weights", steps_to(-3, -3));
  ggml::bind(optimizer, computed(first, left));
  check("a parameter that a rebuilt graph lacks stands still",
        steps_to(-6, -3) && optimizer.step_count(ParamId(1)) == 1);
  ggml::bind(optimizer, computed(first, right));
  check("and moves again once it is back", steps_to(-6, -6));
  ggml::bind(optimizer, computed(first, left));
  ggml::bind(optimizer, computed(second, right));
  check("two graphs step together", steps_to(-9, -9));
  check("and stay bound without another call", steps_to(-12, -12));
  ggml_cgraph* foreign = graph_of(c, new_parameter(c, "stranger", {1}));
  check("a refused graph unbinds nothing",
        refuses("stranger", [&] { ggml::bind(optimizer, foreign); }) && steps_to(-15, -15));

  std::vector<float> own = {0};
  const std::vector<float> own_gradient = {1};
  optimizer.add(group, "the host's own", own, own_gradient);
  ggml::bind(optimizer, computed(first, left));
  check("a parameter of no graph keeps its gradient", steps_to(-18, -15) && own[0] == -1);
}

}  // namespace

int main() {
  check_sorting();
  check_refusals();
  ggml_backend_load_all();
  ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
  check_rebuilding(cpu);
  check_dropping(cpu);
  ggml_backend_free(cpu);
  return failures == 0 ? 0 : 1;
}
