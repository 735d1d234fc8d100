// Whatever goes wrong on one rank is an error on all, changes nothing, and leaves them in step.
#include "support/catch.h"
#include "support/replica.h"

namespace test {
namespace {

using namespace spanstep;

/// The last of three ranks does `deviate`; then all step, and must hear of it.
void check_dissent(const std::function<void(Replica&)>& deviate, const std::string& usual,
                   const std::string& odd) {
  on_ranks(3, [&](const Rank& rank) {
    Replica replica(rank, {.rule = Muon{}});
    replica.backward(0, rank);
    if (rank.index == 2) deviate(replica);
    const Values before = replica.values();
    check_error([&] { replica.optimizer.step(); },
                {"the ranks disagree: on rank 0, " + usual, "but on rank 2, " + odd},
                ErrorCode::mismatch);
    CHECK(same_bits(replica.values(), before));
  });
}

TEST_CASE("ranks that disagree all get an error that names the difference") {
  const auto with_rule = [](const Muon& rule) {
    return [rule](Replica& r) { r.optimizer.set_rule(r.group, rule); };
  };
  check_dissent(with_rule({.lr = 0.010000001}), "group 0's lr is 0.01;",
                "group 0's lr is 0.010000001");
  check_dissent(with_rule({.nesterov = false}), "group 0's nesterov is true",
                "group 0's nesterov is false");
  check_dissent(with_rule({.coefficients = std::vector<NsStep>{{1.5, -0.5, 0}}}),
                "group 0's coefficients is auto", "group 0's coefficients is a list with 1.5");
  check_dissent([](Replica& r) { r.optimizer.add_group(AdamW{}); }, "there are no more groups",
                "group 1 is adamw");
  check_dissent(
      [](Replica& r) {
        r.add({3, 4});
      },
      "there are no more parameters", "parameter 5 is \"w5\", f32[3, 4]");
  check_dissent([](Replica& r) { r.optimizer.set_options({.max_grad_norm = 2}); },
                "max_grad_norm is off", "max_grad_norm is 2");
  check_dissent([](Replica& r) { r.optimizer.set_options({.bucket_bytes = 5000}); },
                "bucket_bytes is 4194304", "bucket_bytes is 5000");
  check_dissent([](Replica& r) { r.optimizer.set_step_count(ParamId(0), 9); }, "parameter 0",
                "parameter 0 is \"w0\", f32[2, 1] in group 0, after step 9");
  check_dissent([](Replica& r) { r.optimizer.set_output(ParamId(0), r.gradients[0].view); },
                "parameter 1", "parameter 0 has an output");
}

TEST_CASE("shapes and calls must agree too, and the ranks can go on once they do") {
  const Trial trial = {.rule = AdamW{}};
  Replica alone(trial);
  alone.backward(0, 0, 2);
  alone.optimizer.step();
  on_ranks(2, [&](const Rank& rank) {
    const bool odd = rank.index == 1;
    Replica reshaped(rank, trial);
    reshaped.add(odd ? Shape{3, 4} : Shape{4, 3});
    check_error([&] { reshaped.optimizer.step(); }, {"f32[4, 3]", "f32[3, 4]"},
                ErrorCode::mismatch);

    Replica replica(rank, trial);
    Optimizer& optimizer = replica.optimizer;
    replica.backward(0, rank);
    check_error([&] { odd ? optimizer.step() : optimizer.check_gradients(); },
                {"the call is check_gradients", "the call is step"}, ErrorCode::mismatch);
    check_error([&] { optimizer.step({.lr_scale = odd ? 0.5 : 1}); }, {"lr_scale is 0.5"},
                ErrorCode::mismatch);
    check_error([&] { optimizer.step_param(ParamId(rank.index)); }, {"the parameter is 1"},
                ErrorCode::mismatch);
    check_error([&] { optimizer.step({.lr_scale = odd ? -1.0 : 1}); },
                {"rank 1: ", "lr_scale is -1"});
    check_error([&] { optimizer.step_param(ParamId(odd ? 99 : 0)); }, {"rank 1: ", "id is 99"});
    check_error([&] { rank.make_optimizer({.threads = odd ? -3 : 1}); },
                {"rank 1: ", "threads is -3"});
    check_error(
        [&] {
          optimizer.step([&] {
            if (odd) throw Error(ErrorCode::mismatch, "the closure");
          });
        },
        {odd ? "the closure" : "rank 1: its closure threw"}, ErrorCode::mismatch);
    CHECK(optimizer.step().applied);
    CHECK(same_bits(replica.values(), alone.values()));
  });
}

TEST_CASE("a rank that has no memory for its shard fails the step on all") {
  on_ranks(2, [](const Rank& rank) {
    float weight = 0;
    Optimizer optimizer = rank.make_optimizer({});
    optimizer.add(optimizer.add_group(AdamCM{.buffer_capacity = 4096}), "huge",
                  flat(&weight, std::int64_t{1} << 32));
    check_error([&] { optimizer.step(); }, {"rank 0: no memory", "\"huge\""},
                ErrorCode::out_of_memory);
  });
}

TEST_CASE("what sharding rules out is refused") {
  on_ranks(2, [](const Rank& rank) {
    Optimizer optimizer = rank.make_optimizer({});
    const GroupId group = optimizer.add_group(Muon{.head_splits = 4});
    const Tensor weights({128, 32});
    const State state(Muon{}, weights.view);
    check_error([&] { optimizer.add(group, "w", weights.view, {}, state); }, {"holds its own"},
                ErrorCode::unsupported);
    const ParamId param = optimizer.add(group, "w", weights.view);
    check_error([&] { static_cast<void>(optimizer.state(param)); }, {"divided among the ranks"},
                ErrorCode::unsupported);
    check_error([&] { optimizer.remove(param); }, {"cannot remove"}, ErrorCode::unsupported);
    optimizer.step();
    CHECK(optimizer.shards().size() == 2);
    check_error([&] { optimizer.set_rule(group, Muon{}); }, {"\"w\"", "needs whole"});
    CHECK_NOTHROW(optimizer.set_rule(group, Muon{.head_splits = 2}));
  });
}

}  // namespace
}  // namespace test
