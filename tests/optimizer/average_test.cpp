// The weights to evaluate, and the loss scaler.
#include <cmath>

#include "support/c_api.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;

Values average_of(const Rig& rig) {
  const Tensor out(rig.trial.shape, {}, DType::f32, Layout::column_major);
  rig.optimizer.average(rig.param, out.view);
  CHECK(out.fences_intact());
  return out.values();
}

TEST_CASE("the average follows the weights under every rule, and changes no step") {
  for (const auto& [name, rule] : all_rules()) {
    if (std::holds_alternative<ScheduleFreeAdamW>(rule)) continue;
    INFO(name);
    Trial trial = {rule, {300, 230}};
    std::visit([](auto& own) { own.average_decay = 0.75; }, trial.rule);
    Rig rig(trial);
    CHECK(same_bits(average_of(rig), trial.start()));
    Values expected;
    for (int step = 0; step < trial.steps; ++step) {
      rig.advance(step, step + 1);
      const Values now = rig.weights.values();
      if (step == 0) expected = now;
      for (std::size_t i = 0; i < now.size(); ++i) expected[i] += (now[i] - expected[i]) / 4;
    }
    CHECK(relative_error(average_of(rig), expected, {}) < 1e-6);
    CHECK(same_bits(rig.weights.values(), Trial{rule, trial.shape}.run()));
  }
}

TEST_CASE("an average of half-precision weights moves by less than their spacing") {
  Rig rig({.rule = Sgd{.average_decay = 0.9999}, .shape = {9}, .weight_type = DType::bf16});
  write(rig.weights.view, Values(9, 1));
  rig.optimizer.step();
  write(rig.weights.view, Values(9, 2));
  for (int step = 0; step < 10000; ++step) rig.optimizer.step();
  CHECK(std::abs(average_of(rig)[8] - (2 - std::pow(0.9999, 10000))) < 1e-4);
}

TEST_CASE("schedule-free weights to evaluate are the mean of z") {
  Rig rig({ScheduleFreeAdamW{.lr = 0.1}, {50}});
  Values mean(50);
  for (int step = 0; step < 200; ++step) {
    rig.advance(step, step + 1);
    const Values z = read(rig.optimizer.state(rig.param)["z"]);
    for (std::size_t i = 0; i < z.size(); ++i) mean[i] += z[i] / 200;
  }
  const Values x = average_of(rig);
  CHECK(relative_error(x, mean, {}) < 1e-5);
  rig.optimizer.average(rig.param, rig.weights.view);
  CHECK(same_bits(rig.weights.values(), x));
}

TEST_CASE("what cannot be averaged, and options that contradict each other, are named") {
  Rig rig({AdamW{}, {4}});
  check_error([&] { average_of(rig); }, {"\"w\"", "average_decay is off"});
  Rig averaged({AdamW{.average_decay = 0.9}, {4}});
  const View state = averaged.optimizer.state(averaged.param)["exp_avg"];
  check_error([&] { averaged.optimizer.average(averaged.param, state); },
              {"shares memory", "exp_avg"});
  check_error([&] { averaged.optimizer.average(averaged.param, state.slice(0, 0, 3)); },
              {"shape is [3]"});
  check_error([] { validate(ScheduleFreeAdamW{.average_decay = 0.9}); },
              {"average_decay", "schedule_free_adamw"});
  check_error([] { validate(AdamW{.beta1 = 0, .nesterov = true}); }, {"nesterov", "beta1"});
  check_error([] { validate(Sgd{.nesterov = true}); }, {"nesterov", "momentum"});
  check_error([] { validate(Sgd{.momentum = 0.9, .dampening = 0.1, .nesterov = true}); },
              {"nesterov", "dampening"});
  check_error([] { validate(Lion{.average_decay = 1}); }, {"average_decay is 1"});
}

TEST_CASE("the loss scale settles just below where float16 overflows") {
  Rig rig({.rule = Sgd{}, .shape = {2}, .gradient_type = DType::f16});
  LossScaler scaler = {.growth_interval = 10};
  double in_c = 65536;
  std::int64_t good_steps = 0;
  int skipped = 0;
  for (int step = 0; step < 200; ++step) {
    const auto scale = static_cast<float>(scaler.scale);
    const bool applied =
        rig.step({10 * scale, 1e-9F * scale}, {.grad_scale = 1 / scaler.scale}).applied;
    scaler.update(applied);
    ok(spanstep_loss_scale(R"({"growth_interval": 10})", applied ? 1 : 0, &in_c, &good_steps));
    CHECK((in_c == scaler.scale && good_steps == scaler.good_steps));
    if (step > 3) CHECK((scaler.scale == 4096 || scaler.scale == 8192));
    skipped += applied ? 0 : 1;
  }
  CHECK(skipped == 4 + 196 / 11);
  for (int step = 0; step < 200; ++step) scaler.update(false);
  CHECK(scaler.scale == 0x1p-14);
  refused(spanstep_loss_scale(R"({"backoff_factor": 1})", 1, &in_c, &good_steps),
          "backoff_factor is 1");
}

TEST_CASE("training goes on at once after any run of infinite batches") {
  for (const int bad : {20, 38, 40, 200}) {
    CAPTURE(bad);
    Rig rig({.rule = Sgd{.lr = 1}, .shape = {1}, .gradient_type = DType::f16});
    LossScaler scaler;
    const auto step = [&](float gradient) {
      const float scaled = gradient * static_cast<float>(scaler.scale);
      scaler.update(rig.step({scaled}, {.grad_scale = 1 / scaler.scale}).applied);
    };
    for (int batch = 0; batch < bad; ++batch) step(INFINITY);
    write(rig.weights.view, {0});
    for (int batch = 0; batch < 100; ++batch) step(0.25F);
    CHECK(rig.weights.values()[0] == -25);
    for (int batch = 0; batch < 2000; ++batch) step(0);
    CHECK(scaler.scale >= 1);
  }
}

TEST_CASE("gradients that overflow float16 at a loss scale of 1 still train") {
  LossScaler scaler;
  int applied = 0;
  for (int step = 0; step < 1000; ++step) {
    const bool fits = 1e6 * scaler.scale < 65504;
    scaler.update(fits);
    applied += fits ? 1 : 0;
  }
  CHECK(applied > 970);
}

TEST_CASE("a constant schedule warms up and never ends") {
  const ConstantSchedule schedule = {.warmup_steps = 4};
  CHECK((schedule(0) == 0.25 && schedule(3) == 1 && schedule(1LL << 40) == 1 &&
         ConstantSchedule()(0) == 1));
  double scale = 0;
  ok(spanstep_schedule(R"({"schedule": "constant", "warmup_steps": 4})", 1, &scale));
  CHECK(scale == 0.5);
  refused(spanstep_schedule(R"({"schedule": "constant", "total_steps": 4})", 1, &scale),
          "total_steps");
}

}  // namespace
}  // namespace test
