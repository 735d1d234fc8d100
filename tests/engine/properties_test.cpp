// What holds for every rule. `Trial::run` also checks that gradients and fences are untouched.
#include <cfenv>
#include <cmath>

#include "support/allocations.h"
#include "support/catch.h"
#include "support/exact.h"
#include "support/executors.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("threads and the order of tasks do not change a bit") {
  for (const auto& [name, rule] : all_rules()) {
    for (const Shape& shape : shapes_for(rule)) {
      Trial trial = {rule, shape, {.max_grad_norm = 1.0, .threads = 1}};
      const Values alone = trial.run();
      for (const int threads : {2, 3, 7}) {
        INFO(name << " on " << threads << " threads, " << count_of(shape) << " values");
        trial.options.threads = threads;
        CHECK(same_bits(trial.run(), alone));
      }
      INFO(name << " in shuffled order, " << count_of(shape) << " values");
      ShuffledExecutor shuffled;
      trial.options.executor = &shuffled;
      CHECK(same_bits(trial.run(), alone));
      if (count_of(shape) > 30000) CHECK(shuffled.phases > 0);
    }
  }
}

TEST_CASE("a host's threads do not change a bit", "[threads]") {
  ThreadExecutor threaded;
  for (const auto& [name, rule] : all_rules()) {
    for (const Shape& shape : shapes_for(rule)) {
      INFO(name << ", " << count_of(shape) << " values");
      Trial trial = {.rule = rule,
                     .shape = shape,
                     .options = {.max_grad_norm = 1.0, .threads = 1},
                     .steps = 3};
      const Values alone = trial.run();
      trial.options.executor = &threaded;
      CHECK(same_bits(trial.run(), alone));
    }
  }
}

TEST_CASE("every instruction set follows the formulas on every path") {
  for (const auto& [name, rule] : all_rules()) {
    if (imitates_bf16(rule)) continue;
    for (const Shape& shape : shapes_for(rule)) {
      Trial trial = {.rule = rule, .shape = shape, .steps = count_of(shape) > 30000 ? 2 : 5};
      const Values exact = exact_training(trial);
      for (const Isa isa : available_isas()) {
        INFO(name << " on " << name_of(isa) << ", " << count_of(shape) << " values");
        trial.options = {.threads = 2, .isa = isa};
        CHECK(relative_error(trial.run(), exact, trial.start()) < tolerance_of(rule));
      }
    }
  }
}

TEST_CASE("parameters that step together get the bits that each gets alone", "[threads]") {
  ThreadExecutor executor;
  Optimizer together({.executor = &executor});
  std::vector<Rig> rigs;
  std::vector<Tensor> copies;
  for (const auto& [name, rule] : all_rules()) {
    const GroupId group = together.add_group(rule);
    for (const Shape& shape : shapes_for(rule)) {
      const Rig& rig = rigs.emplace_back(Trial{rule, shape});
      together.add(group, std::to_string(rigs.size()),
                   copies.emplace_back(shape, rig.trial.start()).view, rig.gradient.view);
    }
  }
  for (int step = 0; step < 3; ++step) {
    for (Rig& rig : rigs) rig.advance(step, step + 1);
    REQUIRE(together.step().applied);
  }
  for (std::size_t i = 0; i < rigs.size(); ++i)
    CHECK(same_bits(copies[i].values(), rigs[i].weights.values()));
}

TEST_CASE("nothing is allocated after the first step") {
  for (const auto& [name, rule] : all_rules()) {
    for (const Isa isa : available_isas()) {
      INFO(name << " on " << name_of(isa));
      Rig rig({.rule = rule,
               .shape = shapes_for(rule).back(),
               .options = {.max_grad_norm = 1.0, .threads = 2, .isa = isa},
               .gradient_layout = Layout::column_major});
      const Tensor late({64, 70});
      const Tensor late_gradient({64, 70}, gaussian(4480, 1));
      const ParamId id = rig.optimizer.add(rig.group, "late", late.view);
      write(rig.gradient.view, rig.trial.gradient(0));
      CHECK(count_allocations([&] { rig.optimizer.step(); }) > 0);
      CHECK(count_allocations([&] {
              rig.optimizer.set_grad(id, late_gradient.view);
              rig.optimizer.set_weights(id, late.view);
              rig.optimizer.set_rule(rig.group, rig.trial.rule);
              for (int step = 0; step < 3; ++step) rig.optimizer.step({.lr_scale = 0.5});
              rig.optimizer.check_gradients();
              rig.optimizer.zero_grad();
            }) == 0);
    }
  }
}

TEST_CASE("a bad gradient is skipped, named and leaves no trace") {
  for (const auto& [name, rule] : all_rules()) {
    for (const float poison : {INFINITY, -INFINITY, NAN, 2e19F}) {
      INFO(name << " with " << poison);
      const Trial trial = {rule, {10, 7}};
      Rig clean(trial);
      Rig hit(trial);
      clean.advance(0, 2);
      hit.advance(0, 1);
      Values bad = trial.gradient(5);
      bad.back() = poison;
      const StepReport report = hit.step(bad);
      CHECK(!report.applied);
      CHECK(report.bad_param == hit.param);
      CHECK(report.bad_param_name == "w");
      hit.advance(1, 2);
      CHECK(same_bits(hit.snapshot(), clean.snapshot()));
    }
  }
}

TEST_CASE("the largest gradients that pass the guard give finite weights and state") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    Rig rig({rule, {40, 50}});
    for (int step = 0; step < 3; ++step) CHECK(rig.step(Values(2000, 1.8e19F)).applied);
    CHECK(all_finite(rig.snapshot()));
    CHECK(distance(rig.weights.values(), rig.trial.start()) > 1e-2);
  }
}

TEST_CASE("with eps 0, what has seen no gradient stays put") {
  for (auto [name, rule] : all_rules()) {
    INFO(name);
    std::visit(
        [](auto& options) {
          options.weight_decay = 0;
          if constexpr (requires { options.eps; }) options.eps = 0;
        },
        rule);
    Rig rig({rule, {6, 9}});
    rig.step(Values(54, 0));
    CHECK(same_bits(rig.weights.values(), rig.trial.start()));
    Values sparse(54, 0);
    sparse[3] = 0.5F;
    sparse[20] = 1e-30F;
    rig.step(sparse);
    CHECK(all_finite(rig.snapshot()));
    CHECK(rig.weights.values()[3] < rig.trial.start()[3]);
    CHECK(rig.weights.values()[53] == rig.trial.start()[53]);
  }
}

TEST_CASE("grad_scale acts as scaled gradients, and lr_scale as a scaled rate") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    Trial trial = {rule, {10, 7}};
    Rig scaled(trial);
    for (int step = 0; step < trial.steps; ++step) {
      Values large = trial.gradient(step);
      for (float& value : large) value *= 1024;
      scaled.step(large, {.lr_scale = 0.25, .grad_scale = 1.0 / 1024});
    }
    std::visit([](auto& options) { options.lr *= 0.25; }, trial.rule);
    CHECK(same_bits(scaled.weights.values(), trial.run()));
  }
}

TEST_CASE("the caller's floating-point mode neither matters nor changes") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    const Trial trial = {rule, {300, 130}, {.max_grad_norm = 1.0, .threads = 2}};
    Rig nearest(trial);
    Rig upward(trial);
    const Values gradient = trial.gradient(0);
    nearest.step(gradient);
    std::fesetround(FE_UPWARD);
    upward.step(gradient);
    const int mode = std::fegetround();
    std::fesetround(FE_TONEAREST);
    CHECK(mode == FE_UPWARD);
    CHECK(same_bits(upward.snapshot(), nearest.snapshot()));
    const volatile float tiny = 1e-38F;
    CHECK(tiny / 4 > 0);
  }
}

TEST_CASE("a decay below the weights' spacing still acts") {
  for (auto [name, rule] : all_rules()) {
    INFO(name);
    if (!shows_tiny_decay(rule)) continue;
    const auto mean_after = [](Rule tried, double weight_decay) {
      std::visit(
          [&](auto& options) {
            options.lr = 3e-5;
            options.weight_decay = weight_decay;
          },
          tried);
      Rig rig({tried, {32, 128}});
      write(rig.weights.view, Values(4096, 1.2F));
      const Values noise = gaussian(8192, 1);
      for (std::int64_t step = 0; step < 200; ++step) {
        rig.optimizer.set_grad(rig.param, matrix(&noise[step * 19], 32, 128));
        rig.optimizer.step();
      }
      return mean(rig.weights.values());
    };
    const auto* muon = std::get_if<Muon>(&rule);
    const double share = muon != nullptr && muon->cautious_decay ? 0.5 : 1;
    const double decay = (mean_after(rule, 0) - mean_after(rule, 5e-4)) / (1.2 * 200 * 1.5e-8);
    CHECK(std::abs(decay / share - 1) < 0.05);
  }
}

}  // namespace
}  // namespace test
