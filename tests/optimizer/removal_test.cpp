// Parameters that come and go: `add_all`, `remove` and `reset`.
#include <malloc.h>

#include "support/allocations.h"
#include "support/c_api.h"
#include "support/checkpoints.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("a removed parameter frees its name and its memory, and its id stays dead") {
  Network network;
  Optimizer& optimizer = network.optimizer;
  const GroupId group = optimizer.add_group(AdamW{});
  for (const char* name : {"a", "b", "c"}) network.add(group, name, {4});
  optimizer.step();
  const Bytes with_all = saved(optimizer);
  const Values before = network.tensors[0].values();

  optimizer.remove(ParamId(0));
  CHECK(optimizer.step().stepped == 2);
  CHECK(network.tensors[0].values() == before);
  CHECK(!optimizer.find("a"));
  CHECK(optimizer.name(ParamId(2)) == "c");
  check_error([&] { optimizer.remove(ParamId(0)); }, {"id 0 has been removed"});
  check_error([&] { optimizer.step_param(ParamId(0)); }, {"id 0 has been removed"});
  check_error([&] { optimizer.load(with_all); }, {"\"a\"", "not registered"}, ErrorCode::mismatch);
  check_error([&] { optimizer.add(group, "twin", network.tensors[4].view); }, {"tied", "\"c\""});

  CHECK(optimizer.add(group, "a", network.tensors[0].view) == ParamId(3));
  CHECK(optimizer.params() == std::vector{ParamId(1), ParamId(2), ParamId(3)});
  CHECK(optimizer.load(with_all).loaded == 3);
}

TEST_CASE("the guard names the earliest bad parameter after a removal, and forgets a removed one") {
  Network network;
  Optimizer& optimizer = network.optimizer;
  const GroupId group = optimizer.add_group(AdamW{});
  for (const char* name : {"a", "b", "c"}) network.add(group, name, {1});
  for (const int gradient : {3, 5}) write(network.tensors[gradient].view, {NAN});
  optimizer.remove(ParamId(0));
  CHECK(optimizer.step().bad_param_name == "b");
  optimizer.remove(ParamId(1));
  CHECK(optimizer.last_report().bad_param_name.empty());
}

TEST_CASE("after a reset, a parameter goes on as a new one would") {
  for (const auto& [name, rule] : all_rules()) {
    for (const bool is_hosted : {false, true}) {
      CAPTURE(name, is_hosted);
      const Trial trial = {.rule = rule, .shape = {6, 5}, .weight_type = DType::bf16};
      Rig rig(trial);
      State state(rule, rig.weights.view);
      Bytes memory(state.bytes());
      state.place(memory);
      if (is_hosted) {
        rig.optimizer.remove(rig.param);
        rig.param = rig.optimizer.add(rig.group, "w", rig.weights.view, rig.gradient.view, state);
      }
      const Bytes fresh = saved(rig.optimizer);
      rig.step(trial.gradient(7), {.collect_stats = true});
      rig.optimizer.reset(rig.param);
      CHECK(saved(rig.optimizer) == fresh);
      CHECK(!rig.optimizer.stats(rig.param));
      write(rig.weights.view, trial.start());
      rig.advance(0, trial.steps);
      CHECK(same_bits(rig.weights.values(), trial.run()));
    }
  }
}

TEST_CASE("a table with sparse rows can be reset, and moved to another slot") {
  Network network;
  Optimizer& optimizer = network.optimizer;
  const GroupId group = optimizer.add_group(Sgd{.lr = 1, .momentum = 0.5});
  network.add(group, "first", {4});
  Values table(6);
  const std::vector<std::int64_t> rows = {2, 2};
  const Values ones(4, 1);
  const ParamId param = optimizer.add(group, "table", matrix(table.data(), 3, 2));
  optimizer.set_grad_rows(param, rows, matrix(ones.data(), 2, 2));
  optimizer.step();
  optimizer.reset(param);
  optimizer.remove(ParamId(0));
  optimizer.step();
  CHECK(table == Values{0, 0, 0, 0, -4, -4});
}

TEST_CASE("tied weights are refused however many were refused before") {
  Values memory(8);
  Optimizer optimizer;
  const GroupId group = optimizer.add_group(AdamW{});
  optimizer.add(group, "a", flat(memory.data(), 4));
  optimizer.add(group, "b", flat(&memory[4], 4));
  for (const int first : {0, 4, 2})
    check_error([&] { optimizer.add(group, "c", flat(&memory[first], 4)); }, {"tied weights"});
  CHECK(optimizer.step().applied);
}

TEST_CASE("several parameters are added all or none, even when memory runs out") {
  Values memory(12);
  Optimizer optimizer;
  const RecipeGroups groups = optimizer.add_groups(Muon{}, AdamW{});
  std::vector<NewParam> params = {{groups.matrix, "a", {memory.data(), {2, 2}}},
                                  {groups.matrix, "b", {&memory[4], {4}}},
                                  {groups.matrix, "c", {&memory[7], {4}}}};
  check_error([&] { optimizer.add_all(params); }, {"\"c\"", "\"b\""});
  params[2].weights.data = &memory[8];
  for (std::int64_t allowed = 0; optimizer.param_count() != 3; ++allowed) {
    REQUIRE(optimizer.param_count() == 0);
    try {
      with_allocation_limit(allowed, [&] { optimizer.add_all(params); });
    } catch (const std::exception&) {
      CHECK(optimizer.step().stepped == 0);
    }
  }
  CHECK(optimizer.params() == std::vector{ParamId(0), ParamId(1), ParamId(2)});
  CHECK(optimizer.group(ParamId(1)) == groups.partner);
  check_error([&] { optimizer.add_groups(Muon{}, AdamW{.lr = -1}); }, {"lr is -1"});
  CHECK(optimizer.group_count() == 2);
}

TEST_CASE("10,000 rounds of add, step and remove leave the heap as it was") {
  Rig rig({AdamW{}, {8, 8}});
  Values weights(64);
  const Values gradient(64, 1);
  const auto heap_after = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      const ParamId param = rig.optimizer.add(rig.group, std::to_string(round), weights, gradient);
      rig.optimizer.step();
      rig.optimizer.remove(param);
    }
    return mallinfo2().uordblks;
  };
  const std::size_t early = heap_after(100);
  CHECK(heap_after(10000) < early + 10000);
  CHECK(rig.optimizer.step_count(rig.param) == 10100);
}

TEST_CASE("C pairs two rules, and removes and resets parameters") {
  const auto handle = create_optimizer();
  spanstep_optimizer* optimizer = handle.get();
  std::int64_t muon = -1;
  std::int64_t partner = -1;
  refused(
      spanstep_optimizer_add_groups(optimizer, R"({"rule": "muon"})",
                                    R"({"rule": "adamw", "state_dtype": "bf16"})", &muon, &partner),
      "must be the rule's");
  ok(spanstep_optimizer_add_groups(optimizer, R"({"rule": "muon"})", R"({"rule": "adamw"})", &muon,
                                   &partner));
  CHECK((muon == 0 && partner == 1));
  Values memory(4);
  const spanstep_view bias = spanstep_flat(memory.data(), SPANSTEP_F32, 4);
  ok(spanstep_optimizer_add_param(optimizer, muon, "bias", &bias, nullptr));
  ok(spanstep_optimizer_set_step_count(optimizer, 0, 7));
  ok(spanstep_optimizer_reset(optimizer, 0));
  std::int64_t steps = -1;
  ok(spanstep_optimizer_get_state(optimizer, 0, nullptr, &steps));
  CHECK(steps == 0);
  ok(spanstep_optimizer_remove(optimizer, 0));
  refused(spanstep_optimizer_reset(optimizer, 0), "has been removed");
  refused(spanstep_optimizer_find_param(optimizer, "bias", &steps), "no parameter is named");
}

}  // namespace
}  // namespace test
