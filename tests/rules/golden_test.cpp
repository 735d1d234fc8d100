#include "support/golden.h"

#include "engine/rule_json.h"
#include "optimizer/recipe_json.h"
#include "support/arrays.h"
#include "support/catch.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

/// One parameter of a stored case.
struct Replay {
  Replay(const GoldenCase& golden, const std::string& prefix)
      : start(golden.tensors.at(prefix + "start")),
        grads(golden.tensors.at(prefix + "grads")),
        end(golden.tensors.at(prefix + "end")),
        weights(start.shape, start.values),
        gradient(start.shape) {}

  void load_gradient(std::int64_t step) const {
    const auto first = grads.values.begin() + step * std::ssize(start.values);
    write(gradient.view, {first, first + std::ssize(start.values)});
  }

  [[nodiscard]] double error() const {
    return relative_error(weights.values(), end.values, start.values);
  }

  const Stored& start;
  const Stored& grads;
  const Stored& end;
  Tensor weights;
  Tensor gradient;
};

TEST_CASE("every rule reproduces the stored outputs of its original") {
  std::vector<GoldenCase> cases = read_golden("rules.safetensors");
  std::ranges::copy(read_golden("published.safetensors"), back_inserter(cases));
  REQUIRE(cases.size() == 32 + 18);
  for (const Isa isa : available_isas()) {
    for (const GoldenCase& golden : cases) {
      CAPTURE(name_of(isa), golden.options);
      const Replay replay(golden, "");
      Optimizer optimizer({.isa = isa});
      Precision precision;
      optimizer.add(optimizer.add_group(parse_rule({"group", golden.options.c_str()}, precision)),
                    "w", replay.weights.view, replay.gradient.view);
      for (std::int64_t step = 0; step < replay.grads.shape[0]; ++step) {
        replay.load_gradient(step);
        optimizer.step();
      }
      CHECK(optimizer.isa() == isa);
      CHECK(replay.error() <= golden.numbers.at("tolerance"));
    }
  }
}

TEST_CASE("every recipe reproduces its class, with its defaults and on both branches") {
  const std::vector<GoldenCase> cases = read_golden("recipes.safetensors");
  REQUIRE(cases.size() == 13);
  for (const Isa isa : available_isas()) {
    for (const GoldenCase& golden : cases) {
      CAPTURE(name_of(isa), golden.options);
      const Replay hidden(golden, "matrix.");
      const Replay bias(golden, "bias.");
      const Replay embedding(golden, "embedding.");
      Optimizer optimizer({.isa = isa});
      Precision precision;
      const RecipeGroups groups =
          optimizer.add_recipe(parse_recipe(golden.options.c_str(), precision));
      optimizer.add(groups, "matrix", hidden.weights.view, hidden.gradient.view);
      optimizer.add(groups, "bias", bias.weights.view, bias.gradient.view);
      optimizer.add(groups, "embedding", embedding.weights.view, embedding.gradient.view,
                    Role::partner);
      for (std::int64_t step = 0; step < hidden.grads.shape[0]; ++step) {
        for (const Replay* replay : {&hidden, &bias, &embedding}) replay->load_gradient(step);
        optimizer.step();
      }
      CHECK(hidden.error() <= golden.numbers.at("tolerance"));
      CHECK(bias.error() <= golden.numbers.at("partner_tolerance"));
      CHECK(embedding.error() <= golden.numbers.at("partner_tolerance"));
    }
  }
}

TEST_CASE("state that the published classes saved loads and continues, in any layout") {
  const std::vector<GoldenCase> cases = read_golden("published_continued.safetensors");
  REQUIRE(cases.size() == 11);
  for (std::size_t number = 0; number < cases.size(); ++number) {
    const GoldenCase& golden = cases[number];
    CAPTURE(golden.options);
    const Stored& start = golden.tensors.at("start");
    const bool is_convolution = start.shape.size() == 4;
    const std::vector<int> nesting = is_convolution ? std::vector{0, 2, 3, 1} : std::vector{0, 1};
    const Block weights(start.shape, nesting, start.values);
    const Block gradient(start.shape, nesting, golden.tensors.at("grads").values);
    Optimizer optimizer;
    Precision precision;
    const GroupId group =
        optimizer.add_group(parse_rule({"group", golden.options.c_str()}, precision));
    const Axes axes = {.fan_out = {static_cast<int>(golden.numbers.at("fan_out"))}};
    optimizer.set_grad_array(
        optimizer.add_array(group, std::to_string(number), weights.array, axes), gradient.array);
    CHECK(optimizer.load(SPANSTEP_TEST_DATA "/published_state.safetensors", {.partial = true})
              .loaded == 1);
    optimizer.step();
    CHECK(relative_error(weights.values(), golden.tensors.at("end").values, start.values) < 1e-5);
  }
}

TEST_CASE("adamw on sparse rows reproduces torch.optim.SparseAdam") {
  const GoldenCase golden = read_golden("sparse_adam.safetensors").at(0);
  const Replay replay(golden, "");
  Optimizer optimizer;
  Precision precision;
  const ParamId param =
      optimizer.add(optimizer.add_group(parse_rule({"group", golden.options.c_str()}, precision)),
                    "w", replay.weights.view);
  const std::int64_t count = replay.grads.shape[1];
  const std::int64_t columns = replay.grads.shape[2];
  const Values& listed = golden.tensors.at("rows").values;
  const std::vector<std::int64_t> rows(listed.begin(), listed.end());
  for (std::int64_t step = 0; step < replay.grads.shape[0]; ++step) {
    optimizer.set_grad_rows(param, std::span(rows).subspan(step * count, count),
                            matrix(&replay.grads.values[step * count * columns], count, columns));
    optimizer.step();
  }
  CHECK(replay.error() < 1e-5);
}

}  // namespace
}  // namespace test
