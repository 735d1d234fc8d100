#include <cmath>

#include "support/catch.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;

/// Adam's first step moves each weight by exactly `lr`, against its gradient's sign.
struct TwoParams {
  explicit TwoParams(const OptimizerOptions& options = {}) : optimizer(options) {}

  Values a = {1, 1};
  Values b = {1};
  Values da = {3, -4};
  Values db = {12};
  Optimizer optimizer;
  GroupId slow = optimizer.add_group(AdamW{.lr = 0.125, .beta1 = 0.5, .beta2 = 0.75, .eps = 0});
  GroupId fast = optimizer.add_group(AdamW{.lr = 0.5, .beta1 = 0.5, .beta2 = 0.75, .eps = 0});
  ParamId first = optimizer.add(slow, "a", a, da);
  ParamId second = optimizer.add(fast, "b", std::span(b), std::span(db));
};

TEST_CASE("each group has its own rate, which lr_scale multiplies and never overwrites") {
  TwoParams pair;
  pair.optimizer.step({.lr_scale = 0.5});
  CHECK(pair.a == Values{0.9375, 1.0625});
  CHECK(pair.b == Values{0.75});
  CHECK(std::get<AdamW>(pair.optimizer.rule(pair.fast)).lr == 0.5);
}

TEST_CASE("a group's options can change between steps") {
  TwoParams pair;
  pair.optimizer.step();
  pair.optimizer.set_rule(pair.fast, AdamW{.lr = 0});
  pair.optimizer.step();
  CHECK(distance(pair.a, {0.75, 1.25}) < 1e-6);
  CHECK(pair.b == Values{0.5});

  Rig grown({TiledMuon{.tile_size = 4}, {100, 90}});
  grown.advance(0, 1);
  grown.optimizer.set_rule(grown.group, TiledMuon{.tile_size = 64});
  Rig large({TiledMuon{.tile_size = 64}, {100, 90}});
  large.advance(0, 1);
  write(large.weights.view, grown.weights.values());
  for (Rig* rig : {&grown, &large}) rig->advance(1, 2);
  CHECK(same_bits(grown.snapshot(), large.snapshot()));
}

TEST_CASE("a parameter without a gradient stands still, step count included") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    Rig rig({rule, {6, 5}});
    rig.advance(0, 2);
    rig.optimizer.set_grad(rig.param, {});
    CHECK(rig.optimizer.step().applied);
    CHECK(rig.optimizer.step_count(rig.param) == 2);
    rig.optimizer.set_grad(rig.param, rig.gradient.view);
    rig.advance(2, 4);
    CHECK(same_bits(rig.weights.values(), rig.trial.run()));
  }
}

TEST_CASE("the report gives the norm of all scaled gradients, when it is measured") {
  CHECK(TwoParams().optimizer.step().grad_norm == 13);
  CHECK(TwoParams().optimizer.step({.grad_scale = 0.5}).grad_norm == 6.5);
  CHECK(TwoParams({.check_finite = false, .max_grad_norm = 1.0}).optimizer.step().grad_norm == 13);
  CHECK(!TwoParams({.check_finite = false}).optimizer.step().grad_norm);
}

TEST_CASE("clipping scales all gradients by one factor, and only down") {
  for (const double limit : {6.5, 100.0}) {
    TwoParams pair({.max_grad_norm = limit});
    pair.optimizer.step();
    const float factor = limit < 13 ? 0.5F : 1.0F;
    CHECK(distance(read(pair.optimizer.state(pair.first)["exp_avg"]),
                   {1.5F * factor, -2 * factor}) < 1e-6);
    CHECK(distance(read(pair.optimizer.state(pair.second)["exp_avg"]), {6 * factor}) < 1e-6);
    CHECK(pair.da == Values{3, -4});
  }
}

TEST_CASE("one bad gradient stops every parameter") {
  TwoParams pair;
  pair.db[0] = NAN;
  CHECK(pair.optimizer.step().bad_param_name == "b");
  CHECK(pair.a == Values{1, 1});
  CHECK(pair.optimizer.step_count(pair.first) == 0);
}

TEST_CASE("the guard judges gradients after grad_scale") {
  TwoParams pair;
  pair.db[0] = 1e30F;
  CHECK(!pair.optimizer.step().applied);
  CHECK(pair.optimizer.step({.grad_scale = 1e-20}).applied);
  pair.db[0] = 1e10F;
  CHECK(!pair.optimizer.step({.grad_scale = 1e10}).applied);
}

TEST_CASE("a closure runs before the step, which returns its loss") {
  TwoParams pair;
  const double loss = pair.optimizer.step(
      [&] {
        pair.db[0] = -1;
        return 2.5 * pair.b[0];
      },
      {.lr_scale = 2});
  CHECK(loss == 2.5);
  CHECK(pair.b == Values{2});
  CHECK(pair.optimizer.last_report().applied);
}

TEST_CASE("zero_grad clears exactly the gradients' elements") {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : kDTypes) {
      Rig rig({.rule = AdamW{},
               .shape = {3, 150, 170},
               .options = {.threads = 2},
               .gradient_type = dtype,
               .gradient_layout = layout});
      write(rig.gradient.view, Values(76500, 1));
      rig.optimizer.zero_grad();
      CHECK(distance(rig.gradient.values(), {}) == 0);
      CHECK(rig.gradient.fences_intact());
    }
  }
}

TEST_CASE("zero_grad refuses a const gradient, and clears no other") {
  TwoParams pair;
  pair.optimizer.set_grad(pair.second, std::as_const(pair.db));
  check_error([&] { pair.optimizer.zero_grad(); }, {"\"b\"", "const"});
  CHECK(pair.da == Values{3, -4});
}

TEST_CASE("zero_grad spares weights that have moved onto a gradient") {
  TwoParams pair;
  pair.optimizer.set_weights(pair.first, pair.da);
  check_error([&] { pair.optimizer.zero_grad(); }, {"\"a\"", "shares memory"});
  CHECK(pair.da == Values{3, -4});
}

TEST_CASE("parameters are found by name, and an optimizer can move") {
  TwoParams pair;
  Optimizer moved = std::move(pair.optimizer);
  CHECK(moved.find("b") == pair.second);
  CHECK(!moved.find("c"));
  CHECK(moved.name(pair.first) == "a");
  CHECK(moved.group(pair.second) == pair.fast);
  moved.step();
  CHECK(pair.b == Values{0.5});
}

TEST_CASE("empty optimizers and empty parameters step") {
  CHECK(Optimizer().step().grad_norm == 0);
  for (const auto& [name, rule] : all_rules()) {
    for (const Shape& shape : {Shape{0, 4}, Shape{4, 0}, Shape{0, 2, 2}}) {
      Rig rig({rule, shape});
      rig.advance(0, 3);
      CHECK(rig.optimizer.step_count(rig.param) == 3);
    }
  }
}

TEST_CASE("schedules warm up, fall, and stay at their final scale") {
  const CosineSchedule cosine = {.warmup_steps = 4, .total_steps = 12, .final_scale = 0.1};
  const LinearSchedule linear = {.warmup_steps = 4, .total_steps = 12};
  const WsdSchedule wsd = {
      .warmup_steps = 2, .total_steps = 12, .decay_steps = 4, .final_scale = 0.5};
  CHECK(std::vector{cosine(0), cosine(3), cosine(4), cosine(12), cosine(99)} ==
        std::vector{0.25, 1.0, 1.0, 0.1, 0.1});
  CHECK(std::abs(cosine(6) - (0.55 + 0.45 * std::sqrt(0.5))) < 1e-12);
  CHECK(std::vector{linear(1), linear(6), linear(11), linear(12)} ==
        std::vector{0.5, 0.75, 0.125, 0.0});
  CHECK(std::vector{wsd(0), wsd(5), wsd(8), wsd(10), wsd(12)} ==
        std::vector{0.5, 1.0, 1.0, 0.75, 0.5});
  CHECK(LinearSchedule{.total_steps = 4}(0) == 1);
  CHECK(CosineSchedule{.warmup_steps = 4, .total_steps = 4}(3) == 1);
  check_error([&] { cosine(-1); }, {"step is -1"});
  check_error([] { CosineSchedule{}(0); }, {"total_steps is 0"});
  check_error([] { LinearSchedule{5, 4}(0); }, {"warmup_steps is 5", "[0, 4]"});
  check_error([] { WsdSchedule{2, 10, 9}(0); }, {"decay_steps is 9", "[0, 8]"});
}

TEST_CASE("set_lr and set_threads keep the other options") {
  Trial trial = {
      Muon{.lr = 1, .weight_decay = 0.3, .head_splits = 2}, {6, 5}, {.max_grad_norm = 0.1}};
  Rig rig(trial);
  rig.optimizer.set_lr(rig.group, 0.01);
  rig.optimizer.set_threads(2);
  check_error([&] { rig.optimizer.set_lr(rig.group, -1); }, {"muon: lr is -1"});
  rig.advance(0, trial.steps);
  std::get<Muon>(trial.rule).lr = 0.01;
  CHECK(same_bits(rig.weights.values(), trial.run()));
  CHECK((rig.optimizer.options().max_grad_norm == 0.1 && rig.optimizer.options().threads == 2));
}

TEST_CASE("a report counts the parameters that stepped") {
  Rig rig({AdamW{}, {3}});
  CHECK(rig.step({1, 2, 3}).stepped == 1);
  CHECK(rig.step({1, 2, NAN}).stepped == 0);
  rig.optimizer.set_grad(rig.param, {});
  CHECK((rig.optimizer.step().applied && rig.optimizer.last_report().stepped == 0));
}

}  // namespace
}  // namespace test
