// State that starts from the weights, or is added or dropped, at other times than the first step.
#include <cmath>

#include "support/allocations.h"
#include "support/catch.h"
#include "support/checkpoints.h"

namespace test {
namespace {

using namespace spanstep;

Values average_of(const Optimizer& optimizer, const Shape& shape) {
  const Tensor out(shape);
  optimizer.average(ParamId(0), out.view);
  return out.values();
}

Rule with_average(Rule rule, std::optional<double> decay) {
  if (!std::holds_alternative<ScheduleFreeAdamW>(rule))
    std::visit([&](auto& own) { own.average_decay = decay; }, rule);
  return rule;
}

TEST_CASE("schedule-free's average has the digits of the master copy") {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    Rig rig({.rule = ScheduleFreeAdamW{.lr = 0.001}, .shape = {70001}, .weight_type = dtype});
    write(rig.weights.view, Values(70001, 1));
    rig.step(Values(70001, 1));
    CHECK(relative_error(average_of(rig.optimizer, {70001}), Values(70001, 0.999F), {}) < 1e-6);
  }
}

TEST_CASE("a step count on fresh state leaves the weights and their average near where they are") {
  const Shape shape = {6, 7};
  const Values ones(42, 1);
  for (const auto& [name, plain] : all_rules()) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f64}) {
      for (const std::string way : {"own", "looked at", "saved", "host's"}) {
        CAPTURE(name, dtype, way);
        const Rule rule = with_average(plain, 0.999);
        const Tensor weights(shape, ones, dtype, Layout::column_major);
        const Tensor gradient(shape, gaussian(42, 1));
        State state(rule, weights.view);
        Doubles memory(state.bytes() / 8);
        state.place(std::as_writable_bytes(std::span(memory)));
        Optimizer optimizer({.threads = 1});
        const GroupId group = optimizer.add_group(rule);
        const ParamId param = way == "host's"
                                  ? optimizer.add(group, "w", weights.view, gradient.view, state)
                                  : optimizer.add(group, "w", weights.view, gradient.view);
        if (way == "looked at") static_cast<void>(optimizer.state(param));
        optimizer.set_step_count(param, 100);
        if (way == "saved") optimizer.load(saved(optimizer));
        CHECK(average_of(optimizer, shape) == ones);
        optimizer.step({.lr_scale = 0.01});
        CHECK(relative_error(weights.values(), ones, {}) < 0.02);
        CHECK(relative_error(average_of(optimizer, shape), ones, {}) < 0.02);
      }
    }
  }
}

TEST_CASE("the stateless call starts schedule-free's fresh state at any step") {
  const ScheduleFreeAdamW rule = {.lr = 1e-4};
  Values weights(9, 1);
  const Values gradient(9, 1);
  State state(rule, weights);
  Doubles memory(state.bytes() / 8);
  state.place(std::as_writable_bytes(std::span(memory)));
  std::vector<std::byte> scratch(scratch_bytes(rule, weights));
  REQUIRE(update(rule, weights, gradient, state, scratch, 100));
  CHECK(relative_error(weights, Values(9, 1), {}) < 0.002);
}

TEST_CASE("state that the host writes is continued, before the step count is set or after") {
  for (const Rule& rule : {Rule(ScheduleFreeAdamW{.lr = 0.1}), Rule(Lion{.average_decay = 0.9})}) {
    for (const bool counts_first : {false, true}) {
      Rig source({rule, {40}});
      source.advance(0, 3);
      Rig target(source.trial);
      write(target.weights.view, source.weights.values());
      if (counts_first) target.optimizer.set_step_count(target.param, 3);
      for (const auto& [label, view] : source.optimizer.state(source.param).tensors()) {
        std::memcpy(target.optimizer.state(target.param)[label].data, view.data,
                    view.size() * size_of(view.dtype));
      }
      target.optimizer.set_step_count(target.param, 3);
      for (Rig* rig : {&source, &target}) rig->advance(3, 4);
      CHECK(same_bits(target.snapshot(), source.snapshot()));
    }
  }
}

TEST_CASE("an average starts and ends in mid-run under every rule, and changes no step") {
  for (const auto& [name, rule] : all_rules()) {
    if (std::holds_alternative<ScheduleFreeAdamW>(rule)) continue;
    INFO(name);
    const Trial trial = {.rule = with_average(rule, {}),
                         .shape = {2, 130, 140},
                         .options = {.threads = 2},
                         .weight_layout = Layout::spaced};
    Rig rig(trial);
    rig.advance(0, 2);
    rig.optimizer.set_rule(rig.group, with_average(rule, 0.75));
    Values expected = rig.weights.values();
    CHECK(same_bits(average_of(rig.optimizer, trial.shape), expected));
    rig.advance(2, 3);
    const Values now = rig.weights.values();
    for (std::size_t i = 0; i < now.size(); ++i) expected[i] += (now[i] - expected[i]) / 4;
    CHECK(relative_error(average_of(rig.optimizer, trial.shape), expected, {}) < 1e-6);
    rig.optimizer.set_rule(rig.group, trial.rule);
    rig.advance(3, 4);
    CHECK(same_bits(rig.weights.values(), trial.run()));
  }
}

TEST_CASE("an average comes and goes 200 times beside state in the host's memory, of any strides") {
  const Shape shape = {5, 7};
  const Sgd plain = {.lr = 1, .momentum = 0.5};
  const Tensor weights(shape);
  const Tensor gradient(shape, Values(35, 1));
  Values memory(5 * 9);
  State state(plain, weights.view);
  state["momentum_buffer"] = strided(&memory[4 * 9], 2, {5, 7}, {-9, 1});
  Optimizer optimizer;
  const GroupId group = optimizer.add_group(plain);
  const ParamId param = optimizer.add(group, "w", weights.view, gradient.view, state);
  optimizer.step();
  for (int round = 0; round < 200; ++round) {
    optimizer.set_rule(group, with_average(plain, 0.5));
    const float before = weights.values()[0];
    optimizer.step();
    REQUIRE(distance(average_of(optimizer, shape), Values(35, (before + weights.values()[0]) / 2)) <
            1e-3);
    optimizer.set_rule(group, plain);
  }
  optimizer.set_rule(group, with_average(plain, 0.5));
  const View average = optimizer.state(param)["average_weights"];
  check_error([&] { optimizer.add(group, "other", average); }, {"average_weights of \"w\""});
}

TEST_CASE("options that cannot be taken leave the state as it is") {
  Rig rig({Sgd{.momentum = 0.5}, {4, 3}});
  rig.advance(0, 2);
  const Bytes before = saved(rig.optimizer);
  const Rule averaged = with_average(rig.trial.rule, 0.5);
  for (std::int64_t allowed = 0;; ++allowed) {
    try {
      with_allocation_limit(allowed, [&] { rig.optimizer.set_rule(rig.group, averaged); });
      break;
    } catch (const std::exception&) {
      REQUIRE((allowed < 100 && saved(rig.optimizer) == before));
    }
  }
  rig.optimizer.set_rule(rig.group, rig.trial.rule);
  rig.optimizer.set_grad_rows(rig.param, {}, rig.gradient.view.slice(0, 0, 0));
  check_error([&] { rig.optimizer.set_rule(rig.group, averaged); }, {"dense gradient"},
              ErrorCode::unsupported);
  CHECK(bool(saved(rig.optimizer) == before));
}

TEST_CASE("a host that evaluates in the weights and puts them back has an unbroken run") {
  for (const Rule& rule : {Rule(ScheduleFreeAdamW{.lr = 0.1}), Rule(AdamW{.average_decay = 0.9})}) {
    for (const DType dtype : kDTypes) {
      const Trial trial = {.rule = rule, .shape = {300}, .weight_type = dtype, .steps = 6};
      Rig rig(trial);
      for (int step = 0; step < trial.steps; ++step) {
        rig.advance(step, step + 1);
        const Values kept = rig.weights.values();
        rig.optimizer.average(rig.param, rig.weights.view);
        write(rig.weights.view, kept);
      }
      CHECK(distance(rig.weights.values(), trial.run()) < 1e-7);
    }
  }
}

TEST_CASE("schedule-free's average in the weights is taken once, and stops a step with an output") {
  Rig rig({ScheduleFreeAdamW{.lr = 0.1}, {30}});
  rig.advance(0, 3);
  const Values average = average_of(rig.optimizer, {30});
  for (int round = 0; round < 2; ++round) rig.optimizer.average(rig.param, rig.weights.view);
  CHECK(same_bits(rig.weights.values(), average));
  CHECK(!rig.step(Values(30, NAN)).applied);
  CHECK(same_bits(rig.weights.values(), average));
  const Tensor output({30});
  rig.optimizer.set_output(rig.param, output.view);
  check_error([&] { rig.advance(3, 4); }, {"\"w\"", "hold their average"});
  rig.optimizer.set_output(rig.param, {});
  rig.advance(3, 4);
  CHECK(relative_error(rig.weights.values(), rig.trial.run(), rig.trial.start()) < 1e-5);
}

}  // namespace
}  // namespace test
