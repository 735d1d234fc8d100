// Known values of single rules, most of them faults that other libraries have had.
#include <cmath>
#include <random>

#include "support/catch.h"
#include "support/exact.h"

namespace test {
namespace {

using namespace spanstep;

/// u of the first step: from zero weights at a rate of 1, the weights become -u.
Values first_direction(const Trial& trial, const Values& gradient) {
  Rig rig(trial);
  write(rig.weights.view, {});
  REQUIRE(rig.step(gradient).applied);
  Values u = rig.weights.values();
  for (float& value : u) value = -value;
  return u;
}

TEST_CASE("muon scales by fan-out over fan-in, whatever the storage order") {
  // With no iteration, u is the gradient at unit norm times the scale.
  for (const Layout layout : kLayouts) {
    const auto scale = [&](const Shape& shape, std::int64_t heads) {
      const Trial trial = {.rule = Muon{.lr = 1, .ns_steps = 0, .head_splits = heads},
                           .shape = shape,
                           .weight_layout = layout,
                           .gradient_layout = layout};
      return distance(first_direction(trial, gaussian(count_of(shape), 3)), {}) / std::sqrt(heads);
    };
    CHECK(std::abs(scale({64, 9}, 1) - 8.0 / 3) < 1e-5);
    CHECK(std::abs(scale({8, 2}, 1) - 2) < 1e-5);
    CHECK(std::abs(scale({2, 8}, 1) - 1) < 1e-5);
    CHECK(std::abs(scale({64, 4}, 4) - 2) < 1e-5);
  }
}

TEST_CASE("muon's norm does not overflow") {
  for (const Isa isa : available_isas()) {
    for (const float size : {1.0F, 4e18F}) {
      const Trial trial = {Muon{.lr = 1, .momentum = 0, .ns_steps = 5}, {2, 2}, {.isa = isa}};
      const Values u = first_direction(trial, {3 * size, 0, 0, 4 * size});
      CHECK(distance(u, {0.72288F, 0, 0, 1.11920F}) < 2e-5);
    }
  }
}

TEST_CASE("clipping scales muon's gradient, not its update") {
  Trial trial = {Muon{.lr = 1}, {12, 20}};
  const Values free = first_direction(trial, gaussian(240, 3));
  trial.options.max_grad_norm = 0.5;
  CHECK(relative_error(first_direction(trial, gaussian(240, 3)), free, {}) < 1e-4);
}

TEST_CASE("the stored momentum is the average, not the update") {
  for (const Rule& rule :
       {Rule(Muon{.momentum = 0.9}), Rule(TiledMuon{}), Rule(Rmnp{.beta = 0.9})}) {
    Rig rig({rule, {8, 5}});
    rig.step(Values(40, 1));
    CHECK(read(rig.optimizer.state(rig.param)["momentum_buffer"]) == Values(40, 0.1F));
  }
}

TEST_CASE("muon stays accurate on matrices of low rank") {
  for (const Shape& shape : {Shape{48, 200}, Shape{200, 48}, Shape{64, 64}}) {
    for (const int rank : {1, 3}) {
      const Values left = gaussian(shape[0] * rank, 1);
      const Values right = gaussian(shape[1] * rank, 2);
      Values gradient(count_of(shape));
      for (std::int64_t i = 0; i < std::ssize(gradient); ++i) {
        for (int k = 0; k < rank; ++k)
          gradient[i] += left[i / shape[1] * rank + k] * right[i % shape[1] * rank + k];
      }
      for (const auto& [name, rule] : all_rules()) {
        if (!std::holds_alternative<Muon>(rule) || imitates_bf16(rule)) continue;
        INFO(name << ", rank " << rank << ", " << shape[0] << " rows");
        Rig rig({rule, shape});
        rig.step(gradient);
        const Values start = rig.trial.start();
        CHECK(relative_error(rig.weights.values(), exact_training(rule, shape, start, {gradient}),
                             start) < tolerance_of(rule));
      }
    }
  }
}

TEST_CASE("row blending survives a zero under a tiny eps, and rows of equal variance") {
  const RowBlendAdamW rule = {.lr = 0.1, .eps = 1e-30, .row_blend = 1, .row_blend_warmup_steps = 0};
  Values with_zero = gaussian(4000, 5);
  with_zero[0] = 0;
  Values nearly_even(4000, 1e-6F);
  for (std::size_t i = 0; i < nearly_even.size(); i += 3) nearly_even[i] *= -1.001F;
  for (const Values& gradient : {with_zero, nearly_even}) {
    Rig rig({rule, {2, 2000}});
    const std::vector<Values> gradients = {gradient, gradient};
    for (const Values& values : gradients) rig.step(values);
    const Values start = rig.trial.start();
    CHECK(relative_error(rig.weights.values(), exact_training(rule, {2, 2000}, start, gradients),
                         start) < 1e-5);
  }
}

TEST_CASE("adam_cm replaces the first entry of least priority, and only by a greater one") {
  Rig rig({AdamCM{.buffer_capacity = 2, .decay_lambda = 1}, {1}});
  const auto priorities_after = [&](float gradient) {
    rig.step({gradient});
    return read(rig.optimizer.state(rig.param)["buffer_priority"]);
  };
  CHECK(priorities_after(2) == Values{2, 0});
  CHECK(priorities_after(-2) == Values{2, 2});
  const Values kept = read(rig.optimizer.state(rig.param)["buffer_exp_avg"]);
  CHECK(priorities_after(2) == Values{2, 2});
  CHECK(read(rig.optimizer.state(rig.param)["buffer_exp_avg"]) == kept);
  CHECK(priorities_after(3) == Values{3, 2});
}

TEST_CASE("adam_cm's weight decay reaches the weights") {
  Rig rig({AdamCM{.lr = 0.5, .weight_decay = 0.5}, {3}});
  write(rig.weights.view, {1, 2, -4});
  rig.step({0, 0, 0});
  CHECK(rig.weights.values() == Values{0.75, 1.5, -3});
}

TEST_CASE("adam_cm's decay acts at its default rate") {
  const auto after = [](double weight_decay) {
    return Trial{AdamCM{.weight_decay = weight_decay}, {20000}}.run();
  };
  const Values start = Trial{AdamCM{}, {20000}}.start();
  const Values with = after(0.02);
  const Values without = after(0);
  double shrink = 0;
  for (std::size_t i = 0; i < start.size(); ++i)
    shrink += (double{without[i]} - with[i]) * start[i];
  CHECK(std::abs(shrink / std::pow(distance(start, {}), 2) / 8e-8 - 1) < 0.1);
}

TEST_CASE("a second moment that underflows does not make a huge step") {
  CHECK(std::abs(first_direction({AdamW{.lr = 1, .eps = 1e-30}, {1}}, {1e-18F})[0]) < 1);
}

TEST_CASE("adamw without bias correction takes the raw first step") {
  const Trial trial = {
      AdamW{.lr = 1, .beta1 = 0.5, .beta2 = 0.9375, .eps = 0, .bias_correction = false}, {2}};
  CHECK(first_direction(trial, {3, -5}) == Values{2, -2});
}

TEST_CASE("seeded random shapes, strides, types and options follow the formulas") {
  std::mt19937_64 random(2026);
  const auto pick = [&](const auto& list) { return list[random() % std::size(list)]; };
  const auto between = [&](double low, double high) {
    return std::uniform_real_distribution(low, high)(random);
  };
  const auto up_to = [&](std::int64_t most) {
    return 1 + static_cast<std::int64_t>(random() % most);
  };
  for (int round = 0; round < 400; ++round) {
    Trial trial = {.rule = pick(all_rules()).rule, .shape = {up_to(24) * 2, up_to(70)}};
    if (imitates_bf16(trial.rule)) continue;
    if (round % 3 == 0) trial.shape.insert(trial.shape.begin(), up_to(3));
    std::visit(
        [&](auto& r) {
          r.lr = between(0.01, 0.1);
          r.weight_decay = between(0, 0.3);
          if constexpr (requires { r.beta1; }) r.beta1 = between(0, 0.99);
          if constexpr (requires { r.beta2; }) r.beta2 = between(0.5, 0.9999);
          if constexpr (requires { r.momentum; }) r.momentum = between(0, 0.99);
          if constexpr (requires { r.eps; }) r.eps = std::pow(10, between(-8, -2));
          if constexpr (requires { r.poles; }) {
            const std::int64_t steps = up_to(7) - 1;
            is_direct_muon(r) ? void(r.poles = 1 + steps % 2) : void(r.ns_steps = steps);
          } else if constexpr (requires { r.ns_steps; }) {
            r.ns_steps = up_to(7) - 1;
          }
          if constexpr (requires { r.tile_size; }) r.tile_size = up_to(40);
          if constexpr (requires { r.row_blend; }) r.row_blend = between(0, 1);
          if constexpr (requires { r.buffer_capacity; }) r.buffer_capacity = up_to(4);
          if constexpr (requires { r.scale; }) {
            r.nesterov = random() % 2 == 0;
            r.scale = MuonScale(random() % 3);
          }
          r.maximize = random() % 4 == 0;
          if constexpr (requires { r.eps_mode; }) {
            r.eps_mode = EpsMode(random() % 2);
            r.decay_mode = DecayMode(random() % 3);
            r.bias_correction = random() % 2 == 0;
          }
        },
        trial.rule);
    trial.options = {.check_finite = random() % 2 == 0,
                     .threads = static_cast<int>(up_to(3)),
                     .isa = pick(available_isas())};
    trial.gradient_type = pick(kDTypes);
    trial.weight_layout = pick(kLayouts);
    trial.gradient_layout = pick(kLayouts);
    trial.steps = static_cast<int>(up_to(6));
    INFO("round " << round << ": " << name_of(trial.rule));
    CHECK(relative_error(trial.run(), exact_training(trial), trial.start()) <
          tolerance_of(trial.rule));
  }
}

}  // namespace
}  // namespace test
