// How the ggml adapter sorts a graph's parameters, and that it keeps their gradients.
#include <spanstep/ggml.h>

#include <cstdio>

int main() {
  using namespace spanstep;
  ggml_context* c = ggml_init({1 << 22, nullptr, true});
  const auto parameter = [&](const char* name, const std::vector<std::int64_t>& sides) {
    ggml_tensor* tensor =
        ggml_new_tensor(c, GGML_TYPE_F32, static_cast<int>(sides.size()), sides.data());
    ggml_set_param(ggml_set_name(tensor, name));
    return tensor;
  };
  ggml_tensor* shift = parameter("shift", {6, 24});
  ggml_tensor* x =
      ggml_get_rows(c, parameter("table", {6, 50}), ggml_new_tensor_1d(c, GGML_TYPE_I32, 24));
  x = ggml_reshape_3d(c, ggml_add(c, x, shift), 6, 6, 4);
  x = ggml_mul_mat(c, parameter("experts", {6, 6, 4}), x);
  x = ggml_conv_2d(c, parameter("kernel", {3, 3, 4, 2}), x, 1, 1, 0, 0, 1, 1);
  x = ggml_conv_2d(c, parameter("one channel", {3, 3, 2, 1}), x, 1, 1, 0, 0, 1, 1);
  ggml_tensor* loss = ggml_sum(c, x);
  ggml_set_loss(loss);
  ggml_cgraph* graph = ggml_new_graph_custom(c, 512, true);
  ggml_build_forward_expand(graph, loss);
  ggml_build_backward_expand(c, graph, nullptr);

  Optimizer optimizer;
  const RecipeGroups groups = {optimizer.add_group(Muon{}), optimizer.add_group(AdamW{})};
  ggml::add(optimizer, groups, graph);
  const auto id = [&](const char* name) { return optimizer.find(name).value_or(ParamId(-1)); };
  const auto sides = [&](const char* name) {
    return optimizer.state(id(name))["momentum_buffer"].shape;
  };
  const ggml_tensor* behind = ggml_graph_get_grad(graph, shift)->view_src;
  const std::array holds = {optimizer.group(id("table")) == groups.partner,
                            optimizer.group(id("one channel")) == groups.partner,
                            sides("kernel") == Extents{2, 36}, sides("experts") == Extents{4, 6, 6},
                            behind != nullptr && (behind->flags & GGML_TENSOR_FLAG_OUTPUT) != 0};
  ggml_free(c);
  for (const bool one : holds) std::puts(one ? "holds" : "FAILS");
  return std::ranges::count(holds, false) == 0 ? 0 : 1;
}
