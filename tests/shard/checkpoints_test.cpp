#include "support/checkpoints.h"

#include <sys/resource.h>

#include <csignal>

#include "support/arrays.h"
#include "support/catch.h"
#include "support/replica.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("ranks step, save and convert 8-bit state as a single process does") {
  for (const Rule& rule : {Rule(AdamW{}), Rule(Muon{})}) {
    const auto run = [&](Replica& replica, const Bytes& start, int rank, int ranks) {
      if (!start.empty()) replica.optimizer.load(start);
      replica.backward(0, rank, rank + ranks);
      replica.optimizer.step();
      return saved(replica.optimizer, {.weights = true});
    };
    Bytes start;
    for (const DType dtype : {DType::i8, DType::i8, DType::f32, DType::i8}) {
      const Trial trial = {.rule = rule, .precision = {dtype}};
      Replica alone(trial);
      const Bytes expected = run(alone, start, 0, 3);
      on_ranks(3, [&](const Rank& rank) {
        Replica replica(rank, trial);
        CHECK(bool(run(replica, start, rank.index, 1) == expected));
      });
      start = expected;
    }
  }
}

TEST_CASE("a checkpoint from 4 ranks resumes on 3, on 1 and in an ordinary optimizer") {
  const ScratchFolder folder;
  const auto path = folder.path / "state";
  for (const NamedRule& named : all_rules()) {
    INFO(named.name);
    const Trial trial = {.rule = named.rule, .weight_type = DType::bf16};
    Replica middle(trial);
    for (int step = 0; step < 3; ++step) {
      middle.backward(step, 0, 4);
      middle.optimizer.step();
    }
    const Bytes ordinary = saved(middle.optimizer);
    on_ranks(4, [&](const Rank& rank) {
      Replica replica(rank, trial);
      for (int step = 0; step < 3; ++step) {
        replica.backward(step, rank);
        replica.optimizer.step();
      }
      replica.optimizer.save(path);
      Bytes bytes(rank.index % 2 == 0 ? ordinary.size() : 0);
      replica.optimizer.save(bytes);
      CHECK((bytes.empty() || bytes == ordinary));
    });
    for (const int ranks : {3, 1}) {
      Replica alone(trial);
      alone.copy_weights(middle);
      alone.optimizer.load(ordinary);
      alone.backward(3, 0, ranks);
      alone.optimizer.step();
      on_ranks(ranks, [&](const Rank& rank) {
        Trial turned = trial;
        turned.weight_layout = Layout::column_major;
        Replica replica(rank, turned);
        replica.copy_weights(middle);
        // Only the first rank's path counts.
        const LoadReport report = replica.optimizer.load(rank.index == 0 ? path : "nowhere");
        CHECK(report.loaded == alone.optimizer.param_count());
        replica.backward(3, rank);
        replica.optimizer.step();
        CHECK(same_bits(replica.values(), alone.values()));
      });
    }
  }
}

TEST_CASE("a load cuts new parameters to suit the options that it restores") {
  const Trial trial = {.rule = Muon{}, .shape = {128, 32}};
  Rig alone(trial);
  alone.advance(0, 1);
  const Bytes bytes = saved(alone.optimizer);
  const Values middle = alone.weights.values();
  alone.advance(1, 2);
  on_ranks(2, [&](const Rank& rank) {
    const Tensor weights(trial.shape, middle);
    const Tensor gradient(trial.shape, trial.gradient(1));
    Optimizer optimizer = rank.make_optimizer({});
    optimizer.add(optimizer.add_group(Muon{.head_splits = 4}), "w", weights.view, gradient.view);
    check_error([&] { optimizer.load(std::span(bytes).first(100)); }, {"cut short"},
                ErrorCode::corrupt);
    optimizer.load(bytes);
    optimizer.step();
    CHECK(same_bits(weights.values(), alone.weights.values()));
  });
}

/// While it exists, files cannot grow past a size, as on a full disk.
struct SizeLimit {
  explicit SizeLimit(rlim_t bytes) : handler(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit limit = {bytes, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~SizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  }

  void (*handler)(int);
  rlimit before = {};
};

TEST_CASE("a save that is cut short fails on all ranks, and leaves the previous checkpoint") {
  const ScratchFolder folder;
  const auto path = folder.path / "state";
  on_ranks(3, [&](const Rank& rank) {
    Replica replica(rank, {.rule = AdamW{}});
    Optimizer& optimizer = replica.optimizer;
    replica.backward(0, rank);
    optimizer.step();
    optimizer.save(path);
    const Bytes first = saved(optimizer);
    optimizer.step();
    for (const std::size_t room : {std::size_t{0}, first.size() / 2, first.size() - 1}) {
      std::optional<SizeLimit> limit;
      if (rank.index == 0) limit.emplace(room);
      std::string message;
      try {
        optimizer.save(path);
      } catch (const Error& error) {
        message = error.what();
      }
      limit.reset();
      optimizer.check_gradients();  // Nobody reports before the limit is lifted.
      CHECK(message.starts_with("rank 0: cannot write"));
    }
    check_error([&] { optimizer.save(folder.path / "no" / "state"); }, {"rank 0: cannot write"},
                ErrorCode::io);
    optimizer.load(path);
    CHECK(optimizer.step_count(ParamId(0)) == 1);
    CHECK((saved(optimizer) == first));
  });
}

TEST_CASE("a bad checkpoint is refused on all ranks, and changes nothing") {
  const ScratchFolder folder;
  on_ranks(2, [&](const Rank& rank) {
    Replica replica(rank, {.rule = AdamW{}});
    Optimizer& optimizer = replica.optimizer;
    const Bytes fewer = saved(optimizer);
    replica.add({5});
    replica.backward(0, rank);
    optimizer.step();
    const Bytes before = saved(optimizer);
    Bytes damaged = before;
    damaged.back() ^= std::byte{1};
    check_error([&] { optimizer.load(damaged); }, {"checksum"}, ErrorCode::corrupt);
    check_error([&] { optimizer.load(folder.path / "none"); }, {"rank 0: cannot read"},
                ErrorCode::io);
    check_error([&] { optimizer.load(fewer); }, {"\"w6\" is registered"}, ErrorCode::mismatch);
    check_error([&] { optimizer.load(fewer, {.partial = rank.index == 0}); }, {"partial is true"},
                ErrorCode::mismatch);
    CHECK((saved(optimizer) == before));
    CHECK(optimizer.load(fewer, {.partial = true}).left_out.size() == 1);
  });
}

TEST_CASE("a whole run with arrays, averages and a frozen parameter is one file, sharded or not") {
  const Shape shape = {3, 3, 70, 130};
  const Trial trial = {AdamW{.average_decay = 0.5}, shape};
  const SaveOptions whole = {true, {{"epoch", "1"}}};
  const auto run = [&](Optimizer optimizer, const Bytes& from) {
    const Block weights(shape, {2, 0, 1, 3}, trial.start());
    const Block gradient(shape, {2, 0, 1, 3}, coarse(trial.gradient(0)));
    Values frozen(5000, 2);
    const GroupId group = optimizer.add_group(trial.rule);
    const ParamId param = optimizer.add_array(group, "w", weights.array, {.fan_out = {3}});
    optimizer.add(group, "frozen", frozen);
    optimizer.set_grad_array(param, gradient.array);
    if (!from.empty()) optimizer.load(from, {.weights = true});
    for (int step = 0; step < 2; ++step) optimizer.step();
    const Block average(shape, {2, 0, 1, 3});
    optimizer.average_array(param, average.array);
    return std::pair(saved(optimizer, whole), average.values());
  };
  const auto first = run(Optimizer(), {});
  const auto second = run(Optimizer(), first.first);
  on_ranks(3, [&](const Rank& rank) {
    CHECK(bool(run(rank.make_optimizer({}), {}) == first));
    CHECK(bool(run(rank.make_optimizer({}), first.first) == second));
    Optimizer optimizer = rank.make_optimizer({});
    const GroupId group = optimizer.add_group(AdamW{});
    Doubles wide(4);
    check_error([&] { optimizer.add(group, "w", wide); }, {"f64"}, ErrorCode::unsupported);
    const Tensor table({4, 4});
    check_error([&] { optimizer.set_grad_rows(optimizer.add(group, "w", table.view), {}, {}); },
                {"sparse"}, ErrorCode::unsupported);
  });
}

TEST_CASE("state that starts, ends or changes its type has the same bits, sharded or not") {
  const Shape shape = {300, 250};
  const auto run = [&](const std::function<Optimizer()>& make, const Rule& first,
                       const Rule& second) {
    const Tensor gradient(shape, coarse(gaussian(count_of(shape), 2)));
    Bytes file;
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      const Tensor weights(shape, gaussian(count_of(shape), 1), dtype);
      Optimizer optimizer = make();
      const GroupId group = optimizer.add_group(first);
      const ParamId param = optimizer.add(group, "w", weights.view, gradient.view);
      if (file.empty()) optimizer.set_step_count(param, 10);
      if (!file.empty())
        optimizer.load(file, {.keep_options = dtype == DType::f16, .weights = true});
      optimizer.step();
      optimizer.set_rule(group, second);
      optimizer.step();
      optimizer.average(param, weights.view);
      file = saved(optimizer, {.weights = true});
    }
    return file;
  };
  for (const auto& rules :
       {std::pair<Rule, Rule>(Sgd{}, Sgd{.momentum = 0.5, .average_decay = 0.5}),
        std::pair<Rule, Rule>(ScheduleFreeAdamW{.lr = 0.1}, ScheduleFreeAdamW{})}) {
    const Bytes alone = run([] { return Optimizer(); }, rules.first, rules.second);
    on_ranks(2, [&](const Rank& rank) {
      CHECK(bool(run([&] { return rank.make_optimizer({}); }, rules.first, rules.second) == alone));
    });
  }
}

}  // namespace
}  // namespace test
