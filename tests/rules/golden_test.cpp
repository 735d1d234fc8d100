#include "support/golden.h"

#include "engine/rule_json.h"
#include "optimizer/recipe_json.h"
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
  const std::vector<GoldenCase> cases = read_golden("rules.safetensors");
  REQUIRE(cases.size() == 32);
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

}  // namespace
}  // namespace test
