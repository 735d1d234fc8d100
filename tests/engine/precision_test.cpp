#include <cmath>

#include "support/catch.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;

constexpr std::array kHalves = {DType::bf16, DType::f16};
constexpr Precision kAllStochastic = {DType::bf16, HalfWeights::stochastic};

TEST_CASE("half-precision gradients and master weights give the bits of float32") {
  for (const auto& [name, rule] : all_rules()) {
    for (const Isa isa : available_isas()) {
      Trial trial = {rule, {3, 18, 37}, {.max_grad_norm = 0.5, .isa = isa}};
      trial.is_coarse = true;
      const Values expected = trial.run();
      for (const DType dtype : kHalves) {
        INFO(name << " on " << name_of(isa) << ", dtype " << int(dtype));
        trial.weight_type = trial.gradient_type = dtype;
        Rig rig(trial);
        rig.advance(0, trial.steps);
        CHECK(same_bits(read(rig.optimizer.state(rig.param)["master_weights"]), expected));
        CHECK(same_bits(rig.weights.values(), Tensor(trial.shape, expected, dtype).values()));
      }
    }
  }
}

TEST_CASE("the master copy follows weights that the host overwrites") {
  Rig rig({.rule = AdamW{.lr = 1e-4}, .shape = {20}, .weight_type = DType::bf16});
  rig.advance(0, 2);
  write(rig.weights.view, Values(20, 5));
  rig.advance(2, 3);
  CHECK(rig.weights.values() == Values(20, 5));
}

TEST_CASE("stochastic rounding depends on seed, name and index, not on threads or layout") {
  for (const auto& [name, rule] : all_rules()) {
    for (const DType dtype : kHalves) {
      INFO(name << ", dtype " << int(dtype));
      Trial trial = {.rule = rule,
                     .shape = shapes_for(rule).back(),
                     .precision = kAllStochastic,
                     .weight_type = dtype,
                     .steps = 2};
      const Values expected = trial.run();
      trial.options.threads = 3;
      trial.weight_layout = Layout::column_major;
      CHECK(same_bits(trial.run(), expected));
      trial.options.seed = 1;
      CHECK(!same_bits(trial.run(), expected));
    }
  }
  Rig rig(
      {.rule = AdamW{}, .shape = {500}, .precision = kAllStochastic, .weight_type = DType::bf16});
  const Tensor twin({500}, rig.trial.start(), DType::bf16);
  rig.optimizer.add(rig.group, "twin", twin.view, rig.gradient.view);
  rig.advance(0, 1);
  CHECK(!same_bits(twin.values(), rig.weights.values()));
}

TEST_CASE("bf16 state stays close to float32 state") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    Trial trial = {rule, {40, 70}};
    const Values expected = trial.run();
    trial.precision.state_dtype = DType::bf16;
    CHECK(relative_error(trial.run(), expected, trial.start()) < 0.02);
  }
}

TEST_CASE("weight decay is not lost in half-precision weights") {
  for (const DType dtype : kHalves) {
    for (const HalfWeights keeping : {HalfWeights::master_copy, HalfWeights::stochastic}) {
      Rig rig({.rule = AdamW{.lr = 1e-3, .weight_decay = 0.01},
               .shape = {512},
               .precision = {.half_weights = keeping},
               .weight_type = dtype});
      write(rig.weights.view, Values(512, 1));
      for (int step = 0; step < 10000; ++step) rig.optimizer.step();
      CHECK(std::abs(mean(rig.weights.values()) - 0.905) < 0.003);
    }
  }
}

TEST_CASE("a bf16 second moment decays") {
  for (const Rule& rule : {Rule(AdamW{}), Rule(RowBlendAdamW{}), Rule(AdamCM{})}) {
    Rig rig({.rule = rule, .shape = {8, 256}, .precision = {DType::bf16}});
    const View second = rig.optimizer.state(rig.param)["exp_avg_sq"];
    write(second, Values(2048, 1));
    for (int step = 0; step < 1000; ++step) rig.optimizer.step();
    CHECK(std::abs(mean(read(second)) - 0.368) < 0.003);
  }
}

TEST_CASE("stochastic rounding is unbiased, also among f16 subnormals") {
  for (const Isa isa : available_isas()) {
    for (const float start : {1.0F, -0x1p-14F, 0x1p-22F}) {
      for (const DType dtype : kHalves) {
        Rig rig({.rule = AdamW{.lr = 0.1, .weight_decay = 1},
                 .shape = {40000},
                 .options = {.isa = isa},
                 .precision = kAllStochastic,
                 .weight_type = dtype});
        write(rig.weights.view, Values(40000, start));
        rig.optimizer.step();
        const Values result = rig.weights.values();
        const auto [low, high] = std::ranges::minmax(result);
        CHECK(std::abs(mean(result) - 0.9 * start) < 0.01 * (high - low));
        CHECK(std::ranges::count(result, low) + std::ranges::count(result, high) == 40000);
      }
    }
  }
}

TEST_CASE("the guard reads half-precision gradients") {
  for (const Isa isa : available_isas()) {
    for (const DType dtype : kHalves) {
      Rig rig({.rule = AdamW{}, .shape = {2}, .options = {.isa = isa}, .gradient_type = dtype});
      CHECK(rig.step({3, 4}).grad_norm == 5);
      CHECK(!rig.step({3, INFINITY}).applied);
      CHECK(!rig.step({NAN, 4}).applied);
    }
  }
}

}  // namespace
}  // namespace test
