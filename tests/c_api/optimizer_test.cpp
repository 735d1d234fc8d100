#include <cmath>
#include <thread>

#include "c_api/boundary.h"
#include "engine/rule_json.h"
#include "support/c_api.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;
using c_api::to_c;

TEST_CASE("every rule goes through JSON and both C levels with the bits of C++") {
  for (const auto& [name, rule] : all_rules()) {
    if (std::holds_alternative<CustomRule>(rule)) continue;  // JSON cannot hold its function.
    const std::string json = rule_json(rule, {}).dump();
    INFO(json);
    const Trial trial = {rule, {300, 130}};
    const Tensor registered(trial.shape, trial.start());
    const Tensor stateless(trial.shape, trial.start());
    const Tensor gradient(trial.shape);
    const std::array views = {to_c(registered.view), to_c(stateless.view), to_c(gradient.view)};
    std::array<int, 2> phases = {};
    const std::array executors = {counting_executor(phases[0]), counting_executor(phases[1])};

    const auto parsed = create(spanstep_rule_create, spanstep_rule_destroy, json.c_str());
    int64_t bytes = 0;
    ok(spanstep_rule_state_bytes(parsed.get(), &views[0], &bytes));
    std::array<std::vector<std::byte>, 2> memory;
    std::array<spanstep_state, 2> states = {};
    for (int i = 0; i < 2; ++i) {
      memory[i].resize(bytes);
      ok(spanstep_rule_state(parsed.get(), &views[i], memory[i].data(), bytes, &states[i]));
    }
    const auto optimizer = create_optimizer();
    ok(spanstep_optimizer_set_executor(optimizer.get(), &executors[0]));
    ok(spanstep_optimizer_add_group(optimizer.get(), json.c_str(), nullptr));
    ok(spanstep_optimizer_add_param_with_state(optimizer.get(), 0, "w", &views[0], &states[0],
                                               nullptr));
    ok(spanstep_optimizer_set_grad(optimizer.get(), 0, &views[2]));

    spanstep_update_options options = SPANSTEP_UPDATE_DEFAULTS;
    options.executor = &executors[1];
    int64_t registry_bytes = 0;
    ok(spanstep_rule_scratch_bytes(parsed.get(), &views[1], &options, &bytes));
    ok(spanstep_optimizer_scratch_bytes(optimizer.get(), &registry_bytes));
    CHECK(registry_bytes == bytes);
    std::vector<std::byte> scratch(bytes);
    ok(spanstep_optimizer_set_scratch(optimizer.get(), scratch.data(), bytes));
    for (int step = 0; step < trial.steps; ++step) {
      write(gradient.view, trial.gradient(step));
      ok(spanstep_optimizer_step(optimizer.get(), nullptr, nullptr));
      ok(spanstep_rule_update(parsed.get(), &views[1], &views[2], &states[1], scratch.data(), bytes,
                              step + 1, &options));
    }
    CHECK(same_bits(registered.values(), trial.run()));
    CHECK(same_bits(stateless.values(), registered.values()));
    CHECK((phases[0] > 0 && phases[1] > 0));
  }
}

TEST_CASE("a C host steps, clips, amends, checks and clears") {
  Values w = {1, 1};
  Values g = {3, 4};
  Values change = {0, 0};
  const auto handle = create_optimizer(R"({"threads": 1.0, "max_grad_norm": 1})");
  spanstep_optimizer* optimizer = handle.get();
  int64_t partner = -1;
  int64_t param = -1;
  const std::array views = {spanstep_flat(w.data(), SPANSTEP_F32, 2), to_c(g), to_c(change)};
  ok(spanstep_optimizer_add_recipe(optimizer, R"({"recipe": "RMNPGrouped", "betas": [0.5, 0.75]})",
                                   nullptr, &partner));
  ok(spanstep_optimizer_add_param(optimizer, partner, "bias", &views[0], nullptr));
  ok(spanstep_optimizer_find_param(optimizer, "bias", &param));
  ok(spanstep_optimizer_set_grad(optimizer, param, &views[1]));
  ok(spanstep_optimizer_set_rule(optimizer, partner, R"({"lr": 0.25})"));
  const char* rule = nullptr;
  ok(spanstep_optimizer_get_rule(optimizer, partner, &rule));
  CHECK(std::string(rule).find(R"("beta2":0.75)") != std::string::npos);

  spanstep_step_options options = SPANSTEP_STEP_DEFAULTS;
  ok(spanstep_schedule(
      R"({"schedule": "wsd", "warmup_steps": 2, "total_steps": 9, "decay_steps": 3})", 0,
      &options.lr_scale));
  spanstep_step_report report = {};
  ok(spanstep_optimizer_step(optimizer, &options, &report));
  CHECK(distance(w, {0.875, 0.875}) < 1e-6);
  CHECK((report.applied == 1 && report.grad_norm == 5 && report.bad_param == -1 &&
         report.bad_param_name == nullptr));

  ok(spanstep_optimizer_set_options(optimizer, R"({"max_grad_norm": null})"));
  ok(spanstep_optimizer_set_output(optimizer, param, &views[2]));
  ok(spanstep_optimizer_set_weights(optimizer, param, &views[0]));
  ok(spanstep_optimizer_step_param(optimizer, param, nullptr, nullptr));
  CHECK((change[0] < -0.1 && w[0] > 0.87));

  g[1] = NAN;
  refused(spanstep_optimizer_check_gradients(optimizer, 1, nullptr), "\"bias\"", SPANSTEP_SKIPPED);
  refused(spanstep_optimizer_step(optimizer, nullptr, &report), "\"bias\"", SPANSTEP_SKIPPED);
  CHECK((report.applied == 0 && report.bad_param == param &&
         report.bad_param_name == std::string("bias")));
  ok(spanstep_optimizer_zero_grad(optimizer));
  CHECK(g == Values{0, 0});
  spanstep_state state = {};
  int64_t steps = 0;
  ok(spanstep_optimizer_get_state(optimizer, param, &state, &steps));
  CHECK((steps == 2 && state.count == 2 && state.names[1] == std::string("exp_avg_sq")));
}

TEST_CASE("bad JSON is refused with its cause") {
  const auto optimizer = create_optimizer(" ");
  const auto add = [&](const std::string& json) {
    return spanstep_optimizer_add_group(optimizer.get(), json.c_str(), nullptr);
  };
  refused(add("{}"), "rule is missing, but must be one of: adamw, muon");
  refused(add(R"({"rule": "adamz"})"), "rule is \"adamz\"");
  refused(add(R"({"rule": "muon", "beta1": 0.9})"),
          "unknown option \"beta1\"; the options are: lr, momentum");
  refused(add(R"({"rule": "muon", "lr": "0.1"})"), "lr is \"0.1\", but must be a number");
  refused(add(R"({"rule": "muon", "lr": -1})"), "muon: lr is -1");
  refused(add(R"({"rule": "muon", "lr": NaN})"), "not valid JSON");
  refused(add(R"({"rule": "muon", "lr": 1e999})"), "not valid JSON");
  refused(add(R"({"rule": "muon", "lr": 1, "lr": 2})"), "\"lr\" is given twice");
  refused(add(R"({"rule": "muon", "ns_steps": 2.5})"), "whole number");
  refused(add(R"({"rule": "muon", "ns_steps": 1e30})"), "ns_steps is 1e+30");
  refused(add(R"({"rule": "adamw", "bias_correction": 1})"), "true or false");
  refused(add("[1]"), "not a JSON object");
  refused(add("{\"rule\": \"\xFF\"}"), "not valid JSON");
  refused(add(R"({"lr": )" + std::string(100000, '[')), "deeper than 16");
  refused(add("{" + std::string(1 << 20, ' ') + "}"), "the limit is 1048576");
  ok(add("\xEF\xBB\xBF{\"rule\": \"muon\"}\r\n"));
  refused(spanstep_optimizer_set_rule(optimizer.get(), 0, R"({"rule": "rmnp"})"),
          "cannot become rmnp");
  refused(spanstep_optimizer_set_rule(optimizer.get(), 0, R"({"state_dtype": "bf16"})"),
          "cannot change");
  refused(spanstep_optimizer_set_rule(optimizer.get(), 1, "{}"), "group id is 1");
  refused(spanstep_optimizer_set_options(optimizer.get(), R"({"threads": 4294967297})"),
          "threads is 4294967297");
}

TEST_CASE("null pointers are errors, and each thread has its own last one") {
  const auto optimizer = create_optimizer();
  const spanstep_view deep = {nullptr, 0, 4, {}, {}};
  const spanstep_executor idle = {};
  refused(spanstep_optimizer_create(nullptr, nullptr), "out is a null pointer");
  refused(spanstep_optimizer_add_param(optimizer.get(), 0, "w", nullptr, nullptr),
          "weights is a null pointer");
  refused(spanstep_optimizer_add_param(optimizer.get(), 0, "w", &deep, nullptr), "rank is 4");
  refused(spanstep_optimizer_find_param(optimizer.get(), nullptr, nullptr),
          "name is a null pointer");
  refused(spanstep_optimizer_set_executor(optimizer.get(), &idle), "run is a null pointer");
  refused(spanstep_optimizer_set_scratch(optimizer.get(), nullptr, 5), "scratch is a null pointer");
  refused(spanstep_optimizer_step(nullptr, nullptr, nullptr), "optimizer is a null pointer");
  std::jthread([] { spanstep_rule_create("{}", nullptr); }).join();
  CHECK(spanstep_last_error() == std::string("optimizer is a null pointer"));
  spanstep_optimizer_destroy(nullptr);
  CHECK(spanstep_version() == std::string(SPANSTEP_VERSION));
  CHECK(SPANSTEP_VERSION ==
        text(SPANSTEP_VERSION_MAJOR, '.', SPANSTEP_VERSION_MINOR, '.', SPANSTEP_VERSION_PATCH));
}

TEST_CASE("C sets a step count, takes a change as an array, and reads the average") {
  Values weights = {1, 2};
  Values gradient = {4, 8};
  Values out(2);
  const int64_t side = 2;
  const auto array = [&](Values& values) {
    return spanstep_array{values.data(), SPANSTEP_F32, 1, &side, nullptr};
  };
  const std::array arrays = {array(weights), array(gradient), array(out)};
  const auto handle = create_optimizer();
  spanstep_optimizer* optimizer = handle.get();
  ok(spanstep_optimizer_add_group(optimizer, R"({"rule": "sgd", "lr": 1, "average_decay": 0.75})",
                                  nullptr));
  ok(spanstep_optimizer_add_array(optimizer, 0, "w", &arrays[0], nullptr, nullptr));
  ok(spanstep_optimizer_set_grad_array(optimizer, 0, &arrays[1]));
  ok(spanstep_optimizer_set_output_array(optimizer, 0, &arrays[2]));
  refused(spanstep_optimizer_set_step_count(optimizer, 0, -1), "step count is -1");
  ok(spanstep_optimizer_set_step_count(optimizer, 0, 100));
  ok(spanstep_optimizer_step(optimizer, nullptr, nullptr));
  int64_t stepped = 0;
  int64_t steps = 0;
  ok(spanstep_optimizer_stepped(optimizer, &stepped));
  ok(spanstep_optimizer_get_state(optimizer, 0, nullptr, &steps));
  CHECK((stepped == 1 && steps == 101 && out == Values{-4, -8} && weights == Values{1, 2}));
  ok(spanstep_optimizer_average_array(optimizer, 0, &arrays[2]));
  CHECK(out == Values{0, 0});
  const spanstep_view view = spanstep_flat(weights.data(), SPANSTEP_F32, 2);
  ok(spanstep_optimizer_average(optimizer, 0, &view));
  CHECK(weights == Values{0, 0});
}

}  // namespace
}  // namespace test
