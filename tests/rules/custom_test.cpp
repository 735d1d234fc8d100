// The property suite runs on a custom rule too. These are the cases that only it has.

#include <nlohmann/json.hpp>

#include "c_api/boundary.h"
#include "support/c_api.h"
#include "support/checkpoints.h"

namespace test {
namespace {

using namespace spanstep;
using internal::c_api::to_c;

void follow_gradient(const CustomBlock& block) {
  std::ranges::copy(block.gradient, block.direction.begin());
}

TEST_CASE("a custom rule may have no state, or six tensors") {
  Rig plain({CustomRule{{"plain", {}, follow_gradient}, 0.5}, {3, 700}});
  plain.step(Values(2100, 2));
  CHECK(plain.optimizer.state(plain.param).tensors().empty());
  CHECK(plain.weights.values()[2099] == plain.trial.start()[2099] - 1);
  CHECK(plain.optimizer.load(saved(plain.optimizer)).loaded == 1);

  const auto count_up = [](const CustomBlock& block) {
    for (int k = 0; k < 6; ++k) {
      for (float& value : block.state.at(k)) value += static_cast<float>(k * block.lr);
    }
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Rig six({.rule = CustomRule{{"six", {"a", "b", "c", "d", "e", "f"}, count_up}, 4},
             .shape = {3, 700},
             .precision = {dtype},
             .weight_type = DType::f16});
    for (int step = 0; step < 2; ++step) six.optimizer.step({.lr_scale = 0.5});
    CHECK(read(six.optimizer.state(six.param)["b"]) == Values(2100, 4));
    CHECK(read(six.optimizer.state(six.param)["f"]) == Values(2100, 20));
    CHECK(six.weights.values() == six.trial.start());
  }
}

TEST_CASE("a custom rule's names and function are checked") {
  check_error([] { CustomKernel("", {}, follow_gradient); }, {"its name", "1 to 64"});
  check_error([] { CustomKernel("a", {"m.1"}, follow_gradient); }, {"\"m.1\""});
  check_error([] { CustomKernel("a", {"m", "m"}, follow_gradient); }, {"m is given twice"});
  check_error([] { CustomKernel("a", {"step"}, follow_gradient); }, {"step is the library's own"});
  check_error([] { CustomKernel("a", std::vector<std::string>(7), follow_gradient); }, {"7 state"});
  check_error([] { CustomKernel("a", {}, nullptr); }, {"no function"});
  check_error([] { Optimizer().add_group(CustomRule{}); }, {"no function"});
}

TEST_CASE("a checkpoint knows a custom rule by its name, and leaves it its function") {
  Rig first({CustomRule{{"mine", {}, follow_gradient}, 0.25}, {4}});
  Rig second({CustomRule{{"mine", {}, follow_gradient}}, {4}});
  second.optimizer.load(saved(first.optimizer));
  for (Rig* rig : {&first, &second}) rig->advance(0, 1);
  CHECK(same_bits(second.snapshot(), first.snapshot()));

  Rig other({CustomRule{{"other", {}, follow_gradient}}, {4}});
  check_error([&] { other.optimizer.load(saved(first.optimizer)); },
              {"saved under custom:mine", "custom:other"}, ErrorCode::mismatch);
  check_error([&] { other.optimizer.set_rule(other.group, first.trial.rule); },
              {"cannot become custom:mine"});
}

TEST_CASE("state outlives the custom rule that named it") {
  const State state(CustomRule{{"a", {std::string(40, 'x')}, follow_gradient}}, Tensor({2}).view);
  CHECK(state.tensors()[0].name == std::string(40, 'x'));
}

TEST_CASE("a custom rule runs on both C levels, and describe reports it") {
  float keep = 0.5F;
  const std::array names = {"trace"};
  const auto function = [](void* host, const spanstep_block* block) {
    for (int64_t i = 0; i < block->count; ++i) {
      float& trace = block->state[0][i];
      trace = *static_cast<float*>(host) * trace + block->gradient[i];
      block->direction[i] = trace;
    }
  };
  spanstep_custom_rule rule = {"heavy_ball", names.data(), 1, function, &keep};
  const Tensor weights({2, 3});
  const Tensor gradient({2, 3}, Values(6, 4));
  const std::array views = {to_c(weights.view), to_c(gradient.view)};

  const auto optimizer = create_optimizer(R"({"isa": "baseline", "max_grad_norm": 100})");
  ok(spanstep_optimizer_add_custom_group(optimizer.get(), &rule, R"({"lr": 1})", nullptr));
  ok(spanstep_optimizer_add_param(optimizer.get(), 0, "a\"b", &views[0], nullptr));
  ok(spanstep_optimizer_set_grad(optimizer.get(), 0, &views[1]));
  ok(spanstep_optimizer_step(optimizer.get(), nullptr, nullptr));
  ok(spanstep_optimizer_set_rule(optimizer.get(), 0, R"({"lr": 0.5})"));
  ok(spanstep_optimizer_step(optimizer.get(), nullptr, nullptr));
  CHECK(weights.values() == Values(6, -7));

  spanstep_rule* stateless = nullptr;
  ok(spanstep_rule_create_custom(&rule, R"({"lr": 1, "threads": 1})", &stateless));
  spanstep_state state = {};
  ok(spanstep_optimizer_get_state(optimizer.get(), 0, &state, nullptr));
  std::vector<std::byte> scratch(4096);
  ok(spanstep_rule_update(stateless, &views[0], &views[1], &state, scratch.data(), 4096, 3,
                          nullptr));
  spanstep_rule_destroy(stateless);
  CHECK(weights.values() == Values(6, -14));

  const char* text = nullptr;
  ok(spanstep_optimizer_describe(optimizer.get(), &text));
  const auto all = nlohmann::json::parse(text);
  CHECK(all["isa"] == "baseline");
  CHECK(all["options"]["max_grad_norm"] == 100);
  CHECK(all["groups"][0]["rule"] == "custom:heavy_ball");
  CHECK(all["groups"][0]["lr"] == 0.5);
  CHECK(
      all["params"].dump() ==
      R"([{"dtype":"f32","group":0,"id":0,"name":"a\"b","seen_as":[2,3],"shape":[2,3],"state_bytes":64,"steps":2}])");

  refused(spanstep_optimizer_describe(optimizer.get(), nullptr), "json is a null pointer");
  refused(
      spanstep_optimizer_add_group(optimizer.get(), R"({"rule": "custom:heavy_ball"})", nullptr),
      "no function");
  rule.state_count = -1;
  refused(spanstep_optimizer_add_custom_group(optimizer.get(), &rule, nullptr, nullptr),
          "state_count is -1");
  rule = {"a", nullptr, 1, function, nullptr};
  refused(spanstep_optimizer_add_custom_group(optimizer.get(), &rule, nullptr, nullptr),
          "state_names");
}

}  // namespace
}  // namespace test
