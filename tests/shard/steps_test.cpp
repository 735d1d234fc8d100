// Sharded steps against one process that is given the averaged gradient.
#include <limits>

#include "support/allocations.h"
#include "support/catch.h"
#include "support/replica.h"

namespace test {
namespace {

using namespace spanstep;

/// The small bucket makes every transfer many rounds, whose ends fall within rows.
constexpr OptimizerOptions kClipped = {.max_grad_norm = 1.0, .threads = 1, .bucket_bytes = 20000};

/// The weights of one process after three steps on the mean of so many ranks' gradients.
Values trained_alone(Trial trial, int ranks) {
  trial.gradient_type = DType::f32;
  Replica alone(trial);
  for (int step = 0; step < 3; ++step) {
    alone.backward(step, 0, ranks);
    alone.optimizer.step({.lr_scale = 0.5, .grad_scale = 2});
  }
  return alone.values();
}

Values trained(const Rank& rank, const Trial& trial) {
  Replica replica(rank, trial);
  for (int step = 0; step < 3; ++step) {
    replica.backward(step, rank);
    CHECK(replica.optimizer.step({.lr_scale = 0.5, .grad_scale = 2}).applied);
    CHECK(same_bits(replica.gradients[3].values(), replica.gradient(3, step, rank.index)));
  }
  for (const Tensor& tensor : replica.weights) CHECK(tensor.fences_intact());
  CHECK(replica.optimizer.step_count(ParamId(3)) == 3);
  return replica.values();
}

TEST_CASE("every rule gives every rank the bits of one process") {
  for (const NamedRule& named : all_rules()) {
    for (int ranks = 1; ranks <= kMostRanks; ++ranks) {
      INFO(named.name << " on " << ranks << " ranks");
      const Trial trial = {.rule = named.rule, .options = kClipped};
      const Values expected = trained_alone(trial, ranks);
      on_ranks(ranks, [&](const Rank& rank) { CHECK(same_bits(trained(rank, trial), expected)); });
    }
  }
}

TEST_CASE("a reset on all ranks starts a parameter anew, and one on some is found out") {
  const auto trained_with_reset = [](Replica& replica, const std::function<void(int)>& backward) {
    for (int step = 0; step < 4; ++step) {
      if (step == 2) replica.optimizer.reset(ParamId(4));
      backward(step);
      replica.optimizer.step();
    }
    return replica.values();
  };
  const Trial trial = {AdamW{}};
  Replica alone(trial);
  const Values expected = trained_with_reset(alone, [&](int step) { alone.backward(step, 0, 2); });
  on_ranks(2, [&](const Rank& rank) {
    Replica replica(rank, trial);
    CHECK(same_bits(trained_with_reset(replica, [&](int step) { replica.backward(step, rank); }),
                    expected));
    if (rank.index == 1) replica.optimizer.reset(ParamId(4));
    check_error([&] { replica.optimizer.step_param(ParamId(4)); }, {"after step 0"},
                ErrorCode::mismatch);
  });
}

TEST_CASE("half precision is rounded as in one process, whatever each rank's layouts and threads") {
  for (const Rule& rule : {Rule(AdamW{.lr = 0.01}), Rule(Rmnp{}), Rule(Muon{.head_splits = 2})}) {
    for (const HalfWeights half : {HalfWeights::master_copy, HalfWeights::stochastic}) {
      INFO(name_of(rule) << ", half_weights " << static_cast<int>(half));
      const Trial trial = {
          .rule = rule,
          .options = {.threads = 1, .seed = 7},
          .precision = {DType::bf16, half},
          .weight_type = half == HalfWeights::stochastic ? DType::bf16 : DType::f16,
          .is_coarse = true};
      const Values expected = trained_alone(trial, 3);
      on_ranks(3, [&](const Rank& rank) {
        Trial own = trial;
        own.options.threads = 1 + rank.index;
        own.gradient_type = kDTypes[rank.index];
        own.weight_layout = kLayouts[1 + 2 * rank.index];
        own.gradient_layout = kLayouts[(4 + rank.index) % kLayouts.size()];
        CHECK(same_bits(trained(rank, own), expected));
      });
    }
  }
}

TEST_CASE("a NaN on one rank skips the step on all") {
  const Trial trial = {.rule = Rmnp{}, .options = kClipped};
  Replica alone(trial);
  const Values start = alone.values();
  alone.backward(0, 0, 4);
  alone.optimizer.step();
  on_ranks(4, [&](const Rank& rank) {
    Replica replica(rank, trial);
    for (int culprit = 0; culprit < 4; ++culprit) {
      replica.backward(1, rank);
      for (const int param : {4, 5}) {
        Values values = replica.gradients[param].values();
        if (rank.index == culprit) values.back() = std::numeric_limits<float>::quiet_NaN();
        write(replica.gradients[param].view, values);
      }
      CHECK(replica.optimizer.check_gradients().bad_param_name == "w4");
      const StepReport report = replica.optimizer.step();
      CHECK((!report.applied && report.bad_param_name == "w4"));
      CHECK(same_bits(replica.values(), start));
    }
    replica.backward(0, rank);
    replica.optimizer.step();
    CHECK(same_bits(replica.values(), alone.values()));
  });
}

TEST_CASE("the norm and the statistics are those of the whole") {
  const Trial trial = {.rule = AdamW{}, .options = kClipped};
  Replica alone(trial);
  alone.backward(0, 0, 3);
  const double norm = alone.optimizer.step({.collect_stats = true}).grad_norm.value();
  const auto near = [](double a, double b) { return std::abs(a - b) <= 1e-6 * b; };
  on_ranks(3, [&](const Rank& rank) {
    Replica replica(rank, trial);
    replica.backward(0, rank);
    CHECK(near(replica.optimizer.check_gradients(3).grad_norm.value(), 3 * norm));
    CHECK(near(replica.optimizer.step({.collect_stats = true}).grad_norm.value(), norm));
    for (std::int64_t id = 0; id < alone.optimizer.param_count(); ++id) {
      const ParamStats got = replica.optimizer.stats(ParamId(id)).value();
      const ParamStats want = alone.optimizer.stats(ParamId(id)).value();
      CHECK((near(got.grad_norm, want.grad_norm) && near(got.update_rms, want.update_rms) &&
             near(got.update_ratio, want.update_ratio)));
    }
    replica.optimizer.zero_grad();
    CHECK(replica.optimizer.check_gradients().grad_norm == 0.0);
  });
}

TEST_CASE("a gradient that some ranks lack counts as zeros, and one that all lack as none") {
  const Trial trial = {.rule = AdamW{.weight_decay = 0.1}};
  Replica alone(trial);
  alone.backward(0, 0, 2);
  Values half = alone.gradient(4, 0, 1);
  for (float& value : half) value /= 2;
  write(alone.gradients[4].view, half);
  alone.optimizer.set_grad(ParamId(3), {});
  alone.optimizer.step();
  on_ranks(2, [&](const Rank& rank) {
    Replica replica(rank, trial);
    replica.backward(0, rank);
    if (rank.index == 0) replica.optimizer.set_grad(ParamId(4), {});
    replica.optimizer.set_grad(ParamId(3), {});
    replica.optimizer.step();
    CHECK(same_bits(replica.values(), alone.values()));
    CHECK(replica.optimizer.step_count(ParamId(3)) == 0);
    CHECK(replica.optimizer.step_count(ParamId(4)) == 1);
  });
}

TEST_CASE("the rest of the interface works as in one process") {
  const Trial trial = {.rule = Rmnp{}};
  const auto script = [](Replica& replica, int first, int end) {
    Optimizer& optimizer = replica.optimizer;
    std::vector<std::byte> scratch(optimizer.scratch_bytes());
    optimizer.set_scratch(scratch);
    replica.backward(0, first, end);
    optimizer.step_param(ParamId(4));
    optimizer.set_scratch({});
    optimizer.set_rule(replica.group, Rmnp{.lr = 0.1});
    const ParamId late = replica.add({300, 20});
    replica.backward(1, first, end);
    optimizer.step();
    optimizer.set_output(late, replica.gradients.back().view);
    optimizer.step();
    Values result = replica.values();
    std::ranges::copy(replica.gradients.back().values(), back_inserter(result));
    return result;
  };
  Replica alone(trial);
  const Values expected = script(alone, 0, 3);
  on_ranks(3, [&](const Rank& rank) {
    Replica replica(rank, trial);
    CHECK(same_bits(script(replica, rank.index, rank.index + 1), expected));
  });
}

TEST_CASE("only the first sharded step allocates") {
  on_ranks(1, [](const Rank& rank) {
    Replica replica(rank, {.rule = Muon{}, .options = kClipped});
    replica.backward(0, rank);
    replica.optimizer.step();
    CHECK(count_allocations([&] { replica.optimizer.step({.collect_stats = true}); }) == 0);
  });
}

}  // namespace
}  // namespace test
