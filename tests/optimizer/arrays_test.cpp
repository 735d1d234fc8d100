#include "support/arrays.h"

#include <numeric>

#include "support/allocations.h"
#include "support/c_api.h"
#include "support/checkpoints.h"
#include "support/exact.h"

namespace test {
namespace {

using namespace spanstep;

const Shape kKernel = {24, 5, 3, 2};  // [out, in, height, width]

/// A convolution that is declared as its memory lies.
struct Convolution {
  Convolution(const Rule& rule, const std::vector<int>& nesting)
      : weights(kKernel, nesting, Trial{rule, kKernel}.start()), gradient(kKernel, nesting) {
    Shape declared;
    for (const int axis : nesting) declared.push_back(kKernel[axis]);
    const auto out = static_cast<int>(std::ranges::find(nesting, 0) - nesting.begin());
    const ParamId param =
        optimizer.add_array(optimizer.add_group(rule), "w",
                            {weights.memory.data(), DType::f32, declared}, {.fan_out = {out}});
    optimizer.set_grad_array(param, {gradient.memory.data(), DType::f32, declared});
  }

  Block weights;
  Block gradient;
  Optimizer optimizer;
};

TEST_CASE("OIHW, OHWI and HWIO get the update of the [out, rest] matrix") {
  for (const auto& [name, rule] : all_rules()) {
    const Trial trial = {rule, {24, 30}};
    const Values expected = trial.run();
    for (const std::vector<int>& nesting : {std::vector{0, 1, 2, 3}, {0, 2, 3, 1}, {2, 3, 1, 0}}) {
      INFO(name << ", first axis " << nesting[0] << ", second " << nesting[1]);
      Convolution convolution(rule, nesting);
      for (int step = 0; step < trial.steps; ++step) {
        convolution.gradient.set(trial.gradient(step));
        convolution.optimizer.step();
      }
      const auto* muon = std::get_if<Muon>(&rule);
      const double tolerance = muon == nullptr ? 1e-5 : (imitates_bf16(rule) ? 2e-2 : 1e-4);
      CHECK(relative_error(convolution.weights.values(), expected, trial.start()) <=
            (nesting[1] == 1 ? 0 : tolerance));
    }
  }
}

TEST_CASE("checkpoints hold state in the declared shape, whatever the memory and the axes") {
  const Shape shape = {3, 26, 2, 1, 23, 21};  // More than one buffer's worth.
  const Trial trial = {CriticalMomenta{.buffer_capacity = 2, .average_decay = 0.5}, shape};
  const auto run = [&](const std::vector<int>& nesting, const Axes& axes, const Bytes& from) {
    Block weights(shape, nesting, trial.start());
    Block gradient(shape, nesting);
    Optimizer optimizer;
    const ParamId param =
        optimizer.add_array(optimizer.add_group(trial.rule), "w", weights.array, axes);
    optimizer.set_grad_array(param, gradient.array);
    if (!from.empty()) optimizer.load(from, {.weights = true});
    for (int step = 0; step < 2; ++step) {
      gradient.set(trial.gradient(step));
      optimizer.step();
    }
    const Block average(shape, nesting);
    optimizer.average_array(param, average.array);
    return std::pair(saved(optimizer, {.weights = true}), average.values());
  };
  const auto first = run({0, 1, 2, 3, 4, 5}, {}, {});
  const auto second = run({0, 1, 2, 3, 4, 5}, {}, first.first);
  CHECK(std::string_view(reinterpret_cast<const char*>(first.first.data()), 2000)
            .find("[2,3,26,2,1,23,21]") != std::string_view::npos);
  for (const auto& [nesting, axes] : {std::pair<std::vector<int>, Axes>{{0, 4, 5, 3, 2, 1}, {}},
                                      {{0, 1, 2, 3, 4, 5}, {{-1, -2}}},
                                      {{2, 1, 4, 5, 0, 3}, {{1, 4}, {2}}}}) {
    CHECK(bool(run(nesting, axes, {}) == first));
    CHECK(bool(run(nesting, axes, first.first) == second));
  }
}

TEST_CASE("weights, gradients, outputs and averages may each lie in another order") {
  const std::vector<std::vector<int>> nestings = {{0, 1, 2, 3}, {0, 2, 3, 1}, {3, 0, 2, 1}};
  for (const Rule& rule : {Rule(AdamW{.average_decay = 0.5}), Rule(Rmnp{.average_decay = 0.5})}) {
    const Trial trial = {rule, {24, 30}};
    Rig plain(trial);
    plain.advance(0, trial.steps);
    const Tensor expected(trial.shape);
    plain.optimizer.average(plain.param, expected.view);
    for (std::size_t i = 0; i < 9; ++i) {
      CAPTURE(name_of(rule), i);
      Block weights(kKernel, nestings[i / 3], trial.start());
      Block gradient(kKernel, nestings[i % 3]);
      Block other(kKernel, nestings[(i + 1) % 3]);
      Optimizer optimizer;
      const ParamId param = optimizer.add_array(optimizer.add_group(rule), "w", weights.array);
      optimizer.set_grad_array(param, gradient.array);
      for (int step = 0; step < trial.steps; ++step) {
        gradient.set(trial.gradient(step));
        optimizer.set_output_array(param, step == 1 ? other.array : Array());
        optimizer.step();
        if (step == 1) {
          Values sum = weights.values();
          std::ranges::transform(sum, other.values(), sum.begin(), std::plus());
          weights.set(sum);
        }
        const Bytes file = saved(optimizer, {.weights = true});
        weights.set(Values(720));
        optimizer.load(file, {.weights = true});
      }
      CHECK(relative_error(weights.values(), plain.weights.values(), trial.start()) < 1e-5);
      for (const Block* out : {&other, &weights}) {
        optimizer.average_array(param, out->array);
        CHECK(relative_error(out->values(), expected.values(), trial.start()) < 1e-5);
      }
      optimizer.zero_grad();
      CHECK(gradient.memory == Values(720));
    }
  }
}

TEST_CASE("a slice with gaps on every axis steps, and nothing around it moves") {
  Values memory(1000);
  const Array weights(&memory[999], {2, 3, 2, 2, 3}, {-500, -100, -30, -10, -2});
  Values gradient(72);
  std::iota(gradient.begin(), gradient.end(), 1.0F);
  Optimizer optimizer;
  const ParamId param = optimizer.add_array(optimizer.add_group(Sgd{.lr = 1}), "w", weights);
  optimizer.set_grad(param, gradient);
  optimizer.step();
  CHECK(count_allocations([&] { optimizer.step(); }) == 0);
  Values expected(1000);
  for (int i = 0; i < 72; ++i) {
    expected[999 - i / 36 * 500 - i / 12 % 3 * 100 - i / 6 % 2 * 30 - i / 3 % 2 * 10 - i % 3 * 2] =
        -2 * gradient[i];
  }
  CHECK(memory == expected);
}

TEST_CASE("a recipe's partner takes scalars, vectors and matrices with a side of 1") {
  Optimizer optimizer;
  const RecipeGroups groups = optimizer.add_recipe(recipes::RMNPGrouped{});
  const auto group_of = [&](const Shape& shape, const Axes& axes = {}) {
    return optimizer.group(optimizer.add_array(groups.matrix,
                                               std::to_string(optimizer.param_count()),
                                               {nullptr, DType::f32, shape}, axes));
  };
  for (const Shape& shape : {Shape{}, {5}, {5, 1}, {1, 5}, {8, 1, 1, 1}})
    CHECK(group_of(shape) == groups.partner);
  CHECK(group_of({8, 4, 1, 1}) == groups.matrix);
  CHECK(group_of({8, 4, 1}, {{1}, {0}}) == groups.partner);
  CHECK(optimizer.describe().find(R"("shape":[8,4,1,1])") != std::string::npos);
}

TEST_CASE("arrays that do not suit are refused, with the reason") {
  Values memory(4000);
  Optimizer optimizer;
  const GroupId group = optimizer.add_group(Muon{});
  const auto refuses = [&](const Array& array, const Axes& axes, const std::string& part) {
    check_error([&] { optimizer.add_array(group, "w", array, axes); }, {"\"w\"", part});
  };
  const Array dense(memory.data(), {4, 3, 2, 2});
  refuses({memory.data(), {4, 3, 2, 2}, {100, 3, 2, 1}}, {}, "overlaps itself");
  refuses({memory.data(), {4, 3, 2, 2}, {13, 10, 3, 1}}, {}, "may overlap itself");
  refuses(dense, {{4}}, "fan-out axis is 4, but it has rank 4");
  refuses(dense, {.stack = {-4}}, "axis 0 is named twice");
  refuses({std::as_const(memory).data(), {4, 3}}, {}, "const");
  refuses({memory.data(), {}}, {}, "needs a matrix");
  check_error([&] { Array(memory.data(), {1, 1, 1, 1, 1, 1, 1, 1, 1}); }, {"rank is 9"});
  check_error([&] { Array(memory.data(), {1LL << 40, 1LL << 40}); }, {"2^44"});
  const ParamId param = optimizer.add_array(group, "w", dense);
  check_error(
      [&] {
        optimizer.set_grad_array(param, {&memory[100], {4, 12}});
      },
      {"shape is [4, 12]", "[4, 3, 2, 2]"});
  optimizer.set_grad_array(param, {&memory[40], {4, 3, 2, 2}, {12, 1, 6, 3}});
  check_error([&] { optimizer.zero_grad(); }, {"gradient", "shares memory with the weights"});
  check_error([&] { optimizer.add_array(group, "tied", dense, {{1}}); }, {"tied weights"});
  CHECK(optimizer.param_count() == 1);
}

TEST_CASE("a C host registers by shape, and binds new memory for each step") {
  const Trial trial = {Muon{}, {6, 20}};
  const auto handle = create_optimizer();
  spanstep_optimizer* optimizer = handle.get();
  const Shape shape = {6, 5, 4};
  const auto array = [&](float* data) {
    return spanstep_array{data, SPANSTEP_F32, 3, shape.data(), nullptr};
  };
  const spanstep_array unbound = array(nullptr);
  ok(spanstep_optimizer_add_group(optimizer, R"({"rule": "muon"})", nullptr));
  refused(spanstep_optimizer_add_array(optimizer, 0, "w", &unbound, R"({"fanout": [0]})", nullptr),
          "fan_out");
  refused(spanstep_optimizer_add_array(optimizer, 0, "w", &unbound, R"({"stack": ["a"]})", nullptr),
          "stack is");
  ok(spanstep_optimizer_add_array(optimizer, 0, "w", &unbound, R"({"fan_out": 0})", nullptr));
  ok(spanstep_optimizer_add_array(optimizer, 0, "frozen", &unbound, nullptr, nullptr));
  Values weights = trial.start();
  for (int step = 0; step < trial.steps; ++step) {
    Values next = weights;
    Values gradient = trial.gradient(step);
    const std::array now = {array(gradient.data()), array(next.data())};
    ok(spanstep_optimizer_set_grad_array(optimizer, 0, now.data()));
    refused(spanstep_optimizer_step(optimizer, nullptr, nullptr), "none are bound");
    ok(spanstep_optimizer_set_weights_array(optimizer, 0, &now[1]));
    ok(spanstep_optimizer_step(optimizer, nullptr, nullptr));
    ok(spanstep_optimizer_set_weights_array(optimizer, 0, nullptr));
    ok(spanstep_optimizer_set_grad_array(optimizer, 0, nullptr));
    weights = next;
  }
  CHECK(same_bits(weights, trial.run()));
}

}  // namespace
}  // namespace test
