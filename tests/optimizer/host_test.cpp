// What a host can take over: memory, threads, timing, and applying the update.
#include <cmath>
#include <filesystem>

#include "support/allocations.h"
#include "support/catch.h"
#include "support/executors.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;

/// A trial's parameter with all its memory the host's.
struct Hosted {
  explicit Hosted(const Trial& trial)
      : weights(trial.shape, trial.start(), trial.weight_type, trial.weight_layout),
        state(trial.rule, weights.view, trial.precision),
        memory(state.bytes()) {
    state.place(memory);
  }

  Tensor weights;
  State state;
  std::vector<std::byte> memory;
};

TEST_CASE("the stateless call gives the registry's bits and allocates nothing") {
  // The OpenMP runtime allocates when it starts its threads.
  CHECK(all_finite(Trial{AdamW{}, {300, 260}, {.threads = 2}}.run()));
  for (const auto& [name, rule] : all_rules()) {
    for (const Shape& shape : shapes_for(rule)) {
      INFO(name << ", " << count_of(shape) << " values");
      const Trial trial = {.rule = rule, .shape = shape, .weight_layout = Layout::column_major};
      const Hosted host(trial);
      // Whatever scratch holds, and wherever it starts.
      std::vector<std::byte> scratch(scratch_bytes(rule, host.weights.view, {.threads = 2}) + 1,
                                     std::byte{0xFF});
      for (int step = 0; step < trial.steps; ++step) {
        const Tensor gradient(shape, trial.gradient(step));
        bool applied = false;
        const std::function<void()> call = [&] {
          applied = update(trial.rule, host.weights.view, gradient.view, host.state,
                           std::span(scratch).subspan(1), step + 1, {.threads = 2});
        };
        CHECK(count_allocations(call) == 0);
        CHECK(applied);
      }
      CHECK(same_bits(host.weights.values(), trial.run()));
    }
  }
}

TEST_CASE("a thread team with no barrier shares a stateless call") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    const Trial trial = {rule, shapes_for(rule).back()};
    const Hosted host(trial);
    for (int step = 0; step < trial.steps; ++step) {
      const Tensor gradient(trial.shape, trial.gradient(step));
      std::atomic<int> applied = 0;
      std::array<std::jthread, 3> team;
      for (int part = 0; part < 3; ++part) {
        team[part] = std::jthread([&, part] {
          const UpdateOptions options = {.part = part, .parts = 3};
          std::vector<std::byte> scratch(scratch_bytes(trial.rule, host.weights.view, options));
          if (update(trial.rule, host.weights.view, gradient.view, host.state, scratch, step + 1,
                     options))
            ++applied;
        });
      }
      team = {};
      CHECK(applied == 3);
    }
    CHECK(same_bits(host.weights.values(), trial.run()));
  }
}

TEST_CASE("the stateless call refuses bad input and changes nothing") {
  const Trial trial = {AdamW{}, {4, 6}};
  const Hosted host(trial);
  const Tensor gradient({4, 6}, Values(24, 1));
  std::vector<std::byte> scratch(scratch_bytes(trial.rule, host.weights.view));
  const auto refuses = [&](const State& state, std::span<std::byte> memory, std::int64_t step,
                           const UpdateOptions& options, std::initializer_list<std::string> parts) {
    check_error(
        [&] {
          static_cast<void>(
              update(trial.rule, host.weights.view, gradient.view, state, memory, step, options));
        },
        parts);
  };
  const auto with_second = [&](const View& view) {
    State state = host.state;
    state["exp_avg_sq"] = view;
    return state;
  };
  refuses(host.state, scratch, 0, {}, {"step is 0"});
  refuses(host.state, std::span(scratch).first(10), 1, {}, {"scratch", "10 bytes"});
  refuses(host.state, scratch, 1, {.part = 2, .parts = 2}, {"part is 2"});
  refuses(host.state, scratch, 1, {.precision = {DType::bf16}},
          {"exp_avg f32[4, 6]", "exp_avg bf16[4, 6]"});
  refuses(State(), scratch, 1, {}, {"holds nothing"});
  refuses(State(trial.rule, host.weights.view), scratch, 1, {}, {"exp_avg", "null pointer"});
  refuses(with_second(host.state["exp_avg"]), scratch, 1, {},
          {"exp_avg_sq", "shares memory with exp_avg"});
  refuses(with_second(host.weights.view), scratch, 1, {},
          {"weights: it shares memory with exp_avg_sq"});
  refuses(with_second(gradient.view), scratch, 1, {}, {"gradient: it shares memory"});
  refuses(with_second(Tensor({4, 6}, {}, DType::f32, Layout::padded).view), scratch, 1, {},
          {"strides differ"});
  check_error([&] { State(trial.rule, host.weights.view).place(std::span(scratch).first(8)); },
              {"8 bytes"});
  write(gradient.view, Values(24, NAN));
  CHECK(!update(trial.rule, host.weights.view, gradient.view, host.state, scratch, 1));
  CHECK(same_bits(host.weights.values(), trial.start()));
  CHECK(std::ranges::count(host.memory, std::byte{0}) == std::ssize(host.memory));
}

TEST_CASE("the registry runs on the host's state and scratch, allocating nothing in any step") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    const Trial trial = {.rule = rule, .shape = {70, 90}, .weight_type = DType::f16};
    const Hosted host(trial);
    const Tensor gradient(trial.shape);
    Optimizer optimizer({.threads = 1});
    const ParamId id =
        optimizer.add(optimizer.add_group(rule), "w", host.weights.view, gradient.view, host.state);
    std::vector<std::byte> scratch(optimizer.scratch_bytes());
    check_error([&] { optimizer.set_scratch(std::span(scratch).subspan(1)); }, {"scratch"});
    optimizer.set_scratch(scratch);
    for (int step = 0; step < trial.steps; ++step) {
      write(gradient.view, trial.gradient(step));
      CHECK(count_allocations([&] { optimizer.step(); }) == 0);
    }
    CHECK(optimizer.state(id).tensors()[0].view.data == host.memory.data());
    CHECK(same_bits(host.weights.values(), trial.run()));
  }
}

TEST_CASE("a run continues on the host's state, which no two parameters may share") {
  const Trial trial = {AdamCM{.buffer_capacity = 2}, {6, 5}};
  const Hosted host(trial);
  const Tensor gradient(trial.shape);
  for (int step = 0; step < trial.steps; ++step) {
    Optimizer optimizer;
    const GroupId group = optimizer.add_group(trial.rule);
    optimizer.set_step_count(
        optimizer.add(group, "w", host.weights.view, gradient.view, host.state), step);
    check_error([&] { optimizer.add(group, "twin", Tensor(trial.shape).view, {}, host.state); },
                {"exp_avg of \"twin\"", "exp_avg of \"w\""});
    optimizer.step([&] { write(gradient.view, trial.gradient(step)); });
  }
  CHECK(same_bits(host.weights.values(), trial.run()));
}

TEST_CASE("the iteration's scratch depends on the largest matrix, not on the model") {
  Values one(1);
  const auto bytes = [&](std::int64_t layers) {
    return static_cast<double>(
        scratch_bytes(Muon{.ns_steps = 5}, stack(one.data(), layers, 3072, 768), {.threads = 2}));
  };
  CHECK(bytes(100) < 1.02 * bytes(1));
  CHECK(bytes(1) < 3.5 * 3072 * 768 * sizeof(float));
}

TEST_CASE("the change can be written out instead of applied, even over the gradient") {
  for (const auto& [name, rule] : all_rules()) {
    for (const Layout layout : kLayouts) {
      INFO(name << ", layout " << int(layout));
      const Trial trial = {
          .rule = rule, .shape = {2, 18, 37}, .gradient_layout = layout, .steps = 1};
      Rig apart(trial);
      const Tensor change(trial.shape, {}, DType::f32, layout);
      apart.optimizer.set_output(apart.param, change.view);
      apart.advance(0, 1);
      CHECK(same_bits(apart.weights.values(), trial.start()));
      Values sum = change.values();
      std::ranges::transform(sum, trial.start(), sum.begin(), std::plus<>());
      CHECK(relative_error(sum, trial.run(), trial.start()) < 1e-5);

      Rig over(trial);
      over.optimizer.set_output(over.param, over.gradient.view);
      over.step(trial.gradient(0));
      CHECK(same_bits(over.gradient.values(), change.values()));
    }
  }
}

TEST_CASE("one parameter can step by itself") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    Rig rig({rule, {6, 5}});
    const Tensor other({6, 5});
    const Tensor unready({6, 5}, Values(30, NAN));
    const ParamId id = rig.optimizer.add(rig.group, "other", other.view, unready.view);
    for (int step = 0; step < rig.trial.steps; ++step) {
      write(rig.gradient.view, rig.trial.gradient(step));
      CHECK(rig.optimizer.step_param(rig.param).applied);
    }
    CHECK(same_bits(rig.weights.values(), rig.trial.run()));
    CHECK(rig.optimizer.step_param(id).bad_param == id);
    CHECK(rig.optimizer.step_count(id) == 0);
    rig.optimizer.set_options({.max_grad_norm = 1.0});
    check_error([&] { rig.optimizer.step_param(rig.param); }, {"max_grad_norm"});
  }
}

TEST_CASE("gradients can be checked without a step") {
  Rig rig({AdamW{}, {2}, {.check_finite = false}});
  const Values before = rig.snapshot();
  write(rig.gradient.view, {3, 4});
  CHECK(rig.optimizer.check_gradients(2).grad_norm == 10);
  CHECK(!rig.optimizer.check_gradients().bad_param);
  write(rig.gradient.view, {3, NAN});
  CHECK(rig.optimizer.check_gradients().bad_param_name == "w");
  CHECK(same_bits(rig.snapshot(), before));
}

TEST_CASE("steps from a host's worker with its executor start no thread") {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  for (const NamedRule& named : all_rules()) {
    std::int64_t started = 0;
    ShuffledExecutor executor;
    std::jthread([&] {
      const std::int64_t before = threads();
      Rig({named.rule, {300, 260}, {.threads = 4, .executor = &executor}}).advance(0, 1);
      started = threads() - before;
    }).join();
    CHECK(started <= 0);
    CHECK(executor.phases > 0);
  }
}

}  // namespace
}  // namespace test
