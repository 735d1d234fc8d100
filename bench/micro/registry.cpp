// How the registry's calls grow with the number of parameters and groups, and sparse steps.
#include <random>

#include "harness.h"

namespace micro {
namespace {

using namespace spanstep;

/// Parameters of 8 values, each in a group of its own. Half of them keep their state in the host's
/// memory.
struct Crowd {
  explicit Crowd(std::int64_t size) : count(size), memory(count * 8 * 5) {
    for (std::int64_t i = 0; i < count; ++i) {
      const GroupId group = optimizer.add_group(AdamW{});
      if (i % 2 == 0) {
        optimizer.add(group, std::to_string(i), part(0, i), part(1, i));
        continue;
      }
      State state(AdamW{}, part(0, i));
      state["exp_avg"] = part(2, i);
      state["exp_avg_sq"] = part(3, i);
      optimizer.add(group, std::to_string(i), part(0, i), part(1, i), state);
    }
  }

  View part(std::int64_t kind, std::int64_t i) { return flat(&memory[(kind * count + i) * 8], 8); }

  std::int64_t count;
  std::vector<float> memory;
  Optimizer optimizer{{.threads = 1}};
};

/// `prepare` gives the action that is timed.
void add_growth(const std::string& name,
                const std::function<std::function<void()>(Crowd&)>& prepare) {
  benchmark::RegisterBenchmark(("registry/" + name).c_str(),
                               [=](benchmark::State& state) {
                                 Crowd crowd(state.range(0));
                                 crowd.optimizer.step();
                                 const std::function<void()> action = prepare(crowd);
                                 while (state.KeepRunning()) action();
                                 state.SetComplexityN(crowd.count);
                               })
      ->RangeMultiplier(10)
      ->Range(1000, 100'000)
      ->Complexity()
      ->Unit(benchmark::kMillisecond);
}

void add_table(const std::string& name, std::int64_t listed) {
  add("embedding/" + name, false, [=](benchmark::State& state, const Setup& setup) {
    constexpr std::int64_t kRows = 1'000'000;
    micro::Array table(kRows * 64);
    micro::Array gradient(listed * 64);
    Optimizer optimizer({.threads = setup.threads, .isa = setup.isa});
    const ParamId param =
        optimizer.add(optimizer.add_group(AdamW{}), "table", table.matrix(kRows, 64));
    std::vector<std::int64_t> rows(listed);
    std::mt19937 random(1);
    if (listed == kRows) {
      optimizer.set_grad(param, gradient.matrix(kRows, 64));
    } else {
      optimizer.set_grad_rows(param, rows, gradient.matrix(listed, 64));
    }
    optimizer.step();
    measure(state, setup, {static_cast<double>(listed * 64)}, [&] {
      for (std::int64_t i = 0; i < listed && listed < kRows; ++i)
        rows[i] = static_cast<std::int64_t>(random() % kRows);
      optimizer.step();
    });
  });
}

}  // namespace

void add_registry() {
  add_growth("add", [](Crowd& crowd) { return [&] { const Crowd fresh(crowd.count); }; });
  add_growth("rebind_and_step_each", [](Crowd& crowd) {
    return [&, kind = 0]() mutable {
      kind = 4 - kind;
      for (std::int64_t i = 0; i < crowd.count; ++i) {
        crowd.optimizer.set_weights(ParamId(i), crowd.part(kind, i));
        crowd.optimizer.set_grad(ParamId(i), crowd.part(1, i));
        crowd.optimizer.step_param(ParamId(i));
      }
    };
  });
  add_growth("set_rule", [](Crowd& crowd) {
    return [&] {
      for (std::int64_t i = 0; i < crowd.count; ++i)
        crowd.optimizer.set_rule(GroupId(i), AdamW{.lr = 0.5});
    };
  });
  add_growth("save_and_load", [](Crowd& crowd) {
    return [&, bytes = std::vector<std::byte>(crowd.optimizer.checkpoint_bytes())]() mutable {
      crowd.optimizer.save(bytes);
      crowd.optimizer.load(bytes);
    };
  });
  add_table("dense", 1'000'000);
  add_table("2048_rows", 2048);
}

}  // namespace micro
