// Memory that parameters share, or that moves.
#include <spanstep/eigen.h>

#include "optimizer/range_index.h"
#include "support/catch.h"
#include "support/checkpoints.h"

namespace test {
namespace {

using namespace spanstep;

struct Pair {
  Pair() {
    const GroupId group = optimizer.add_group(AdamW{});
    optimizer.add(group, "a", a, gradient);
    optimizer.add(group, "b", b, gradient);
  }

  void refuses(const std::string& culprit, const std::string& victim) {
    check_error([&] { optimizer.step(); }, {culprit, victim});
    CHECK((a == Values(8, 1) && b == Values(8, 2) && optimizer.step_count(ParamId(0)) == 0));
  }

  Values a = Values(8, 1);
  Values b = Values(8, 2);
  Values gradient = Values(8, 3);
  Values spare = Values(8);
  Optimizer optimizer;
};

TEST_CASE("a gradient or an output may not lie on another parameter's memory") {
  Pair pair;
  Optimizer& optimizer = pair.optimizer;
  optimizer.set_grad(ParamId(0), pair.b);
  pair.refuses("gradient of \"a\"", "weights of \"b\"");
  check_error([&] { optimizer.zero_grad(); }, {"weights of \"b\""});
  check_error([&] { optimizer.step_param(ParamId(0)); }, {"weights of \"b\""});
  optimizer.set_grad(ParamId(0), optimizer.state(ParamId(1))["exp_avg"]);
  pair.refuses("gradient of \"a\"", "exp_avg of \"b\"");
  optimizer.set_grad(ParamId(0), pair.gradient);

  optimizer.set_output(ParamId(1), pair.a);
  pair.refuses("output of \"b\"", "weights of \"a\"");
  optimizer.set_output(ParamId(1), pair.gradient);
  pair.refuses("output of \"b\"", "gradient of \"a\"");
  for (const ParamId param : {ParamId(0), ParamId(1)}) optimizer.set_output(param, pair.spare);
  pair.refuses("output of \"a\"", "output of \"b\"");
  CHECK(optimizer.step_param(ParamId(0)).applied);

  for (const ParamId param : {ParamId(0), ParamId(1)}) optimizer.set_output(param, {});
  CHECK(optimizer.step().stepped == 2);
}

TEST_CASE("a search among 100,000 ranges of any sizes looks at a few") {
  internal::RangeIndex index;
  std::vector<internal::AddressRange> ranges;
  for (std::int64_t i = 0, next = 0; i < 100000; ++i) {
    ranges.push_back({next, next + (std::int64_t{4} << (i % 1000 == 0 ? 30 : i % 7))});
    index.add(ranges.back(), i);
    next = ranges.back().end;
  }
  std::int64_t most = 0;
  std::int64_t found = 0;
  for (const internal::AddressRange& range : ranges)
    most = std::max(most, index.for_each_meeting(range, [&](const auto&) { ++found; }));
  CHECK((found == 100000 && most < 20));
}

TEST_CASE("10,000 parameters in as many groups can be rebound, stepped, saved and loaded") {
  constexpr std::int64_t kCount = 10000;
  Values memory(2 * kCount);
  const Values gradient = {1};
  Optimizer optimizer({.threads = 1});
  for (std::int64_t i = 0; i < kCount; ++i)
    optimizer.add(optimizer.add_group(Sgd{}), std::to_string(i), flat(&memory[i], 1), gradient);
  for (std::int64_t i = 0; i < kCount; ++i) {
    optimizer.set_rule(GroupId(i), Sgd{.lr = 0.5});
    optimizer.set_weights(ParamId(i), flat(&memory[kCount + i], 1));
    optimizer.step_param(ParamId(i));
  }
  CHECK((std::ranges::count(memory, -0.5F) == kCount && memory[0] == 0));
  CHECK(optimizer.load(saved(optimizer)).loaded == kCount);
}

TEST_CASE("a followed Eigen object may be assigned to") {
  Eigen::MatrixXf w = Eigen::MatrixXf::Zero(3, 4);
  Eigen::MatrixXf dw;
  Optimizer optimizer({});
  follow(optimizer, optimizer.add_group(Sgd{.lr = 1}), "w", w, dw);
  CHECK(optimizer.step().stepped == 0);
  for (int step = 0; step < 200; ++step) {
    dw = Eigen::MatrixXf(Eigen::MatrixXf::Ones(3, 4));
    w = Eigen::MatrixXf(w);
    optimizer.step();
  }
  CHECK(w == Eigen::MatrixXf::Constant(3, 4, -200));
  dw = Eigen::MatrixXf(Eigen::MatrixXf::Ones(3, 4));
  optimizer.zero_grad();
  CHECK(dw.isZero());
  dw.setOnes(4, 3);
  check_error([&] { optimizer.step(); }, {"gradient of \"w\"", "[4, 3]"});
}

TEST_CASE("a view may not span more than 2^44 elements over all its axes") {
  Pair pair;
  const View far = strided(pair.spare.data(), 2, {2, 2}, {1LL << 44, 1LL << 43});
  check_error([&] { pair.optimizer.add(GroupId(0), "far", far); }, {"2^44"});
}

}  // namespace
}  // namespace test
