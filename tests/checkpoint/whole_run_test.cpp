// Weights and metadata beside the state, and parameters that have no state yet.

#include <cmath>

#include "support/c_api.h"
#include "support/checkpoints.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE(
    "weights stay if told to, and their absence when demanded or a clash of names is an error") {
  Rig source({AdamW{}, {3}});
  source.advance(0, 1);
  Rig target(source.trial);
  check_error([&] { target.optimizer.load(saved(source.optimizer), {.weights = true}); },
              {"\"w\" has no weights"}, ErrorCode::mismatch);
  target.optimizer.load(saved(source.optimizer, {.weights = true}), {.weights = false});
  CHECK(same_bits(target.weights.values(), target.trial.start()));
  CHECK(same_bits(state_of(target.optimizer), state_of(source.optimizer)));

  Values other(2);
  source.optimizer.add(source.group, "w.exp_avg", other);
  check_error([&] { saved(source.optimizer, {.weights = true}); }, {"\"w.exp_avg\"", "rename"});
  CHECK(source.optimizer.load(saved(source.optimizer)).loaded == 2);
  check_error(
      [&] {
        saved(target.optimizer, {.metadata = {{"spanstep.version", "9"}}});
      },
      {"spanstep.version"});
  check_error(
      [&] {
        saved(target.optimizer, {.metadata = {{"cursor", "\xFF"}}});
      },
      {"cursor", "UTF-8"});

  const Values model = {1, 2, 3};
  target.optimizer.load(
      safetensors_file(R"({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}})",
                       std::as_bytes(std::span(model))),
      {.weights = true});
  CHECK(target.snapshot() == Values{1, 2, 3, 0, 0, 0, 0, 0, 0, 0});
}

TEST_CASE("metadata stays text, and an empty optimizer can read it") {
  const ScratchFolder folder;
  const std::string path = (folder.path / "run").string();
  const auto optimizer = create_optimizer();
  refused(
      spanstep_optimizer_save_with(optimizer.get(), path.c_str(), R"({"metadata": {"epoch": 3}})"),
      "must be a string");
  const std::string metadata = R"({"":"","a\"}":"[\n\\"})";
  ok(spanstep_optimizer_save_with(optimizer.get(), path.c_str(),
                                  (R"({"weights": true, "metadata": )" + metadata + "}").c_str()));
  ok(spanstep_optimizer_load_with(optimizer.get(), path.c_str(), R"({"weights": true})"));
  const char* report = nullptr;
  ok(spanstep_optimizer_load_report(optimizer.get(), &report));
  CHECK(std::string_view(report).ends_with(metadata + R"(,"weights":true})"));
  CHECK(Optimizer()
            .load(SPANSTEP_TEST_DATA "/checkpoint_v2.safetensors", {.partial = true})
            .metadata == Metadata{{"epoch", "3"}});
}

TEST_CASE("C saves weights and metadata to memory") {
  const char* options = R"({"weights": true, "metadata": {"epoch": "3"}})";
  const auto optimizer = create_optimizer();
  Values weights = {1, 2, 3};
  const spanstep_view view = spanstep_flat(weights.data(), SPANSTEP_F32, 3);
  ok(spanstep_optimizer_add_group(optimizer.get(), R"({"rule": "sgd"})", nullptr));
  ok(spanstep_optimizer_add_param(optimizer.get(), 0, "w", &view, nullptr));
  std::int64_t bytes = 0;
  ok(spanstep_optimizer_checkpoint_bytes_with(optimizer.get(), options, &bytes));
  std::vector<std::byte> memory(bytes);
  refused(spanstep_optimizer_save_memory_with(optimizer.get(), memory.data(), bytes, nullptr),
          "must have");
  ok(spanstep_optimizer_save_memory_with(optimizer.get(), memory.data(), bytes, options));
  std::ranges::fill(weights, 0);
  ok(spanstep_optimizer_load_memory(optimizer.get(), memory.data(), bytes, R"({"weights": true})"));
  CHECK(weights == Values{1, 2, 3});
  CHECK(Optimizer().load(memory, {.partial = true}).metadata == Metadata{{"epoch", "3"}});
}

TEST_CASE("the stored checkpoint of version 2 loads whole") {
  // It was saved after these same steps.
  Network expected = version_2_network();
  for (int step = 0; step < 3; ++step) expected.optimizer.step();
  Network network = version_2_network();
  CHECK(network.optimizer.load(SPANSTEP_TEST_DATA "/checkpoint_v2.safetensors", {.weights = true})
            .loaded == 4);
  for (std::int64_t id = 0; id < 4; ++id) {
    CHECK(network.optimizer.step_count(ParamId(id)) == (id == 2 ? 0 : 3));
    CHECK(relative_error(network.tensors[2 * id].values(), expected.tensors[2 * id].values(), {}) <
          1e-5);
    for (const auto& [label, view] : network.optimizer.state(ParamId(id)).tensors()) {
      CHECK(relative_error(read(view), read(expected.optimizer.state(ParamId(id))[label]), {}) <
            (view.dtype == DType::bf16 ? 1e-2 : 1e-5));
    }
  }
}

TEST_CASE("state starts from zeros whenever it is first used, and returns to them on a load") {
  const Trial trial = {AdamW{}, {300}};
  const Bytes fresh = saved(Rig(trial).optimizer);
  for (int round = 0; round < 3; ++round) {  // Later rounds get memory that has been used.
    Rig rig(trial);
    CHECK(!rig.step(Values(300, NAN)).applied);
    CHECK(bool(saved(rig.optimizer) == fresh));
    rig.advance(0, 2);
    rig.optimizer.load(fresh);
    write(rig.weights.view, trial.start());
    rig.advance(0, trial.steps);
    CHECK(same_bits(rig.weights.values(), trial.run()));
  }
}

TEST_CASE("a value that a narrower type cannot hold is refused") {
  Rig wide({.rule = AdamW{}, .shape = {70000}, .weight_type = DType::f64});
  Values last(70000);
  last.back() = 1e5F;
  write(wide.weights.view, last);
  Rig half({.rule = AdamW{}, .shape = {70000}, .weight_type = DType::f16});
  check_error(
      [&] { half.optimizer.load(saved(wide.optimizer, {.weights = true}), {.weights = true}); },
      {"weights", "too large for f16"}, ErrorCode::mismatch);
  last.back() = 1e30F;
  REQUIRE(wide.step(last).applied);
  check_error([&] { half.optimizer.load(saved(wide.optimizer)); },
              {"exp_avg_sq", "too large for f32"}, ErrorCode::mismatch);
}

}  // namespace
}  // namespace test
