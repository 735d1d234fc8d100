// What a user gets who sets no option and reads no warning.
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>

#include "support/c_api.h"
#include "support/checkpoints.h"
#include "support/exact.h"
#include "support/executors.h"
#include "support/gradients.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("Muon is the direct method, unless an option of the iteration is named") {
  const Shape shape = {40, 60};
  const Tensor gradient(shape, gaussian(count_of(shape), 1));
  const auto is_like = [&](const Muon& rule, MuonMethod method) {
    return same_bits(update_of(rule, gradient, shape),
                     update_of(Muon{.method = method}, gradient, shape));
  };
  CHECK(is_like({}, MuonMethod::direct));
  CHECK(is_like({.arithmetic = Arithmetic::f32}, MuonMethod::direct));
  CHECK(is_like({.ns_steps = 5}, MuonMethod::newton_schulz));
  CHECK(is_like({.coefficients = NsPreset::jordan}, MuonMethod::newton_schulz));
  CHECK(is_like({.normalization = NsNormalization::frobenius}, MuonMethod::newton_schulz));
  CHECK(is_like({.ns_steps = 5, .method = MuonMethod::direct}, MuonMethod::direct));
  CHECK(is_like(std::get<Muon>(rules_of(recipes::OfficialMuonWithAuxAdam{}).matrix),
                MuonMethod::newton_schulz));
}

TEST_CASE("the quantizer keeps a few distinct values among many zeros") {
  Values values(32);
  std::ranges::copy(Values{1, 2, 3}, values.end() - 3);
  Lut lut;
  const Tensor out({1, 32});
  lut.unpack(lut.pack(matrix(values.data(), 1, 32)), 0, out.view);
  CHECK(out.values() == values);
}

TEST_CASE("a load takes the weights that a file has, unless it is told not to") {
  Rig first({AdamW{}, {6, 5}});
  first.advance(0, 2);
  const Bytes whole = saved(first.optimizer, {.weights = true});
  Rig second(first.trial);
  second.optimizer.load(whole, {.weights = false});
  second.optimizer.load(saved(first.optimizer));
  CHECK(second.weights.values() == first.trial.start());
  second.optimizer.load(whole);
  CHECK(same_bits(second.snapshot(), first.snapshot()));

  second.optimizer.set_weights_array(second.param, {});
  check_error([&] { second.optimizer.load(whole); },
              {"none are bound", "turn the option weights off"});
}

TEST_CASE("a grad_scale of 0, as a partly filled C struct has, is an error") {
  const auto optimizer = create_optimizer();
  spanstep_step_options options = {};
  options.lr_scale = 1;
  refused(spanstep_optimizer_step(optimizer.get(), &options, nullptr), "grad_scale is 0");
  refused(spanstep_optimizer_check_gradients(optimizer.get(), 0, nullptr), "grad_scale is 0");
  check_error([] { static_cast<void>(scratch_bytes(Sgd{}, Tensor({1}).view, {.grad_scale = 0})); },
              {"grad_scale is 0"});
}

TEST_CASE("a child of fork can step, quantize and attend, and so can its own child") {
  Rig rig({AdamW{}, {500000}, {.threads = 2}});
  const Tensor tokens({4, 1024, 64}, gaussian(std::int64_t{4} * 1024 * 64, 1));
  const Tensor out({4, 64});
  Lut lut({.threads = 2});
  const LutLayout layout = lut.layout(tokens.view);
  std::vector<std::uint8_t> codes(layout.code_count());
  Values codebooks(layout.level_count());
  KvCache cache({.kv_heads = 4, .head_dim = 64, .threads = 2});
  const std::function<bool(int)> works = [&](int generations) {
    lut.quantize(tokens.view, codes, codebooks);
    cache.append(tokens.view, tokens.view);
    cache.attend(Tensor({4, 64}).view, 1, out.view);
    if (!rig.optimizer.step().applied) return false;
    if (generations == 0) return true;
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(works(generations - 1) ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0;
  };
  CHECK(works(2));
}

TEST_CASE("a small step is not shared out, and a large one is") {
  for (const std::int64_t side : {64, 256}) {
    ShuffledExecutor executor;
    Network network;
    network.optimizer.set_options({.executor = &executor});
    const GroupId group = network.optimizer.add_group(AdamW{});
    for (const char* name : {"a", "b", "c", "d"}) network.add(group, name, {side, side});
    network.optimizer.step();
    CHECK((executor.phases > 0) == (side == 256));
  }
}

TEST_CASE("changes that the host adds to half-precision weights reach what steps in place do") {
  for (const auto& [name, rule] : all_rules()) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      for (const HalfWeights keeping : {HalfWeights::master_copy, HalfWeights::stochastic}) {
        CAPTURE(name, dtype, keeping);
        const Trial trial = {.rule = rule,
                             .shape = {6, 21},
                             .precision = {.half_weights = keeping},
                             .weight_type = dtype};
        Rig rig(trial);
        const Tensor change(trial.shape);
        rig.optimizer.set_output(rig.param, change.view);
        for (int step = 0; step < trial.steps; ++step) {
          rig.advance(step, step + 1);
          Values sum = rig.weights.values();
          std::ranges::transform(sum, change.values(), sum.begin(), std::plus());
          write(rig.weights.view, sum);
        }
        CHECK(same_bits(rig.weights.values(), trial.run()));
      }
    }
  }
}

TEST_CASE("the stateless call starts an average from the weights, at any step and in any parts") {
  for (const int parts : {1, 3}) {
    const Rule rule = Sgd{.lr = 0, .average_decay = 0.999};
    const Tensor weights({200000}, Values(200000, 1));
    State state(rule, weights.view);
    Bytes memory(state.bytes());
    state.place(memory);
    Bytes scratch(scratch_bytes(rule, weights.view, {.threads = 1}));
    for (int part = 0; part < parts; ++part) {
      CHECK(update(rule, weights.view, Tensor({200000}).view, state, scratch, 100,
                   {.threads = 1, .part = part, .parts = parts}));
    }
    CHECK(read(state["average_weights"]) == weights.values());
  }
}

TEST_CASE("state that the host has kept is not stepped without its count") {
  const Tensor weights({4});
  const Tensor gradient({4}, Values(4, 1));
  State state(AdamW{}, weights.view);
  Bytes memory(state.bytes());
  state.place(memory);
  for (const bool is_fresh : {true, false}) {
    Optimizer optimizer;
    const ParamId param =
        optimizer.add(optimizer.add_group(AdamW{}), "w", weights.view, gradient.view, state);
    if (!is_fresh) {
      check_error([&] { optimizer.step(); }, {"exp_avg of \"w\"", "set_step_count"});
      optimizer.set_step_count(param, 1);
    }
    CHECK(optimizer.step().applied);
  }
}

TEST_CASE("a schedule-free average that the host copies into the weights is turned back") {
  const Trial trial = {.rule = ScheduleFreeAdamW{.lr = 0.05}, .shape = {6, 5}, .steps = 8};
  Rig rig(trial);
  rig.advance(0, 5);
  const Tensor average(trial.shape);
  rig.optimizer.average(rig.param, average.view);
  write(rig.weights.view, average.values());
  rig.advance(5, 8);
  CHECK(relative_error(rig.weights.values(), trial.run(), trial.start()) < 1e-5);
}

/// Another writer's momentum for "w", which holds 1, 2, 3 and 4.
Bytes foreign_momentum(const std::string& shape) {
  const Values values = {1, 2, 3, 4};
  return safetensors_file(
      R"({"w.momentum_buffer":{"dtype":"F32","data_offsets":[0,16],"shape":)" + shape + "}}",
      std::as_bytes(std::span(values)));
}

TEST_CASE("state that a view could hold in two orders is refused") {
  Values weights(4);
  const auto with_view = [&](const View& view) {
    Optimizer optimizer;
    optimizer.add(optimizer.add_group(Muon{}), "w", view);
    return optimizer;
  };
  Optimizer turned = with_view(matrix(weights.data(), 2, 2).transposed());
  check_error([&] { turned.load(foreign_momentum("[2,2]")); }, {"either way round", "add_array"},
              ErrorCode::mismatch);
  check_error([&] { with_view(matrix(weights.data(), 1, 4)).load(foreign_momentum("[1,2,2]")); },
              {"[1, 2, 2]", "add_array"}, ErrorCode::mismatch);
  CHECK(with_view(matrix(weights.data(), 2, 2)).load(foreign_momentum("[2,2]")).loaded == 1);

  Optimizer arrays;
  const ParamId param =
      arrays.add_array(arrays.add_group(Muon{}), "w", {weights.data(), {2, 2}}, {.fan_out = {-1}});
  arrays.load(foreign_momentum("[2,2]"));
  CHECK(read(arrays.state(param)["momentum_buffer"]) == Values{1, 3, 2, 4});
  check_error([&] { turned.load(saved(arrays)); }, {"saved from an array"}, ErrorCode::mismatch);
  check_error([&] { arrays.load(saved(turned)); }, {"saved from a view"}, ErrorCode::mismatch);
}

TEST_CASE(
    "a view of one row or column takes the partner, unless it was saved under the matrix rule") {
  for (const Shape& shape : {Shape{768, 1}, {1, 768}, {3, 1, 5}}) {
    const Recipe recipe = recipes::OfficialMuonWithAuxAdam{};
    Rig old({rules_of(recipe).matrix, shape});
    old.advance(0, 2);

    const Tensor weights(shape, old.weights.values());
    Optimizer optimizer;
    const RecipeGroups groups = optimizer.add_recipe(recipe);
    const ParamId param = optimizer.add(groups, "w", weights.view, old.gradient.view);
    CHECK(optimizer.group(param) == groups.partner);

    optimizer.load(saved(old.optimizer), {.keep_options = shape[0] == 1});
    CHECK(optimizer.group(param) == groups.matrix);
    old.advance(2, 3);
    optimizer.step();
    CHECK(same_bits(weights.values(), old.weights.values()));
  }
}

}  // namespace
}  // namespace test
