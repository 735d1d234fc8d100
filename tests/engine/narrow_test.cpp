// State of 8 bits.
#include <spanstep/update.h>

#include <cmath>

#include "support/catch.h"
#include "support/checkpoints.h"

namespace test {
namespace {

using namespace spanstep;

constexpr Precision kNarrow = {DType::i8};
const std::vector<Rule> kNarrowRules = {
    AdamW{.lr = 0.01, .weight_decay = 0.1},
    AdamW{.lr = 0.01, .amsgrad = true, .nesterov = true, .average_decay = 0.7}, Muon{},
    Muon{.ns_steps = 5, .head_splits = 2, .row_norm_beta = 0.9}};

TEST_CASE("8-bit state stays close to float32 state, on every instruction set and shape") {
  for (const Rule& rule : kNarrowRules) {
    for (const Shape& shape : {Shape{2, 1}, {34, 33}, {3, 18, 64}, {40, 1100}}) {
      for (const Isa isa : available_isas()) {
        CAPTURE(rule.index(), shape, name_of(isa));
        Trial trial = {rule, shape, {.isa = isa}};
        const Values expected = trial.run();
        trial.precision = kNarrow;
        CHECK(relative_error(trial.run(), expected, trial.start()) < 0.05);
      }
    }
  }
}

TEST_CASE("8-bit state has the same bits on any threads, from any layout and type") {
  for (const Rule& rule : kNarrowRules) {
    for (const Shape& shape : {Shape{2, 20, 96}, {40, 1700}, {2, 33001}}) {
      Trial trial = {
          .rule = rule, .shape = shape, .precision = kNarrow, .steps = 2, .is_coarse = true};
      const Values expected = trial.run();
      trial.options.threads = 3;
      for (const Layout layout : {Layout::column_major, Layout::padded, Layout::reversed}) {
        CAPTURE(rule.index(), shape, layout);
        trial.weight_layout = layout;
        CHECK(same_bits(trial.run(), expected));
      }
      trial.weight_type = trial.gradient_type = DType::bf16;
      trial.weight_layout = Layout::column_major;
      Rig rig(trial);
      rig.advance(0, trial.steps);
      CHECK(same_bits(read(rig.optimizer.state(rig.param)["master_weights"]), expected));
    }
  }
}

TEST_CASE("8-bit state takes 17 bytes for 16 numbers") {
  const View weights = matrix(static_cast<float*>(nullptr), 256, 512);
  CHECK(State(AdamW{}, weights, kNarrow).bytes() == 2 * 256 * 512 * 17 / 16);
  CHECK(State(Muon{}, weights, kNarrow).bytes() == 256 * 512 * 17 / 16);
}

TEST_CASE("beside gradients a thousand times as large, a weight takes its own steps") {
  std::array<Values, 2> ends;
  for (const bool is_narrow : {false, true}) {
    Rig rig({.rule = AdamW{}, .shape = {1024}, .precision = is_narrow ? kNarrow : Precision()});
    write(rig.weights.view, Values(1024));
    for (int step = 0; step < 200; ++step) {
      Values gradient = gaussian(1024, step);
      for (std::size_t i = 0; i < 1024; ++i)
        gradient[i] = (gradient[i] + 1) * (i % 32 == 0 ? 1000.0F : 1.0F);
      rig.step(gradient);
    }
    ends.at(is_narrow ? 1 : 0) = rig.weights.values();
  }
  CHECK(relative_error(ends[1], ends[0], {}) < 0.06);
}

TEST_CASE("an 8-bit second moment decays as it should, and an idle weight comes to rest") {
  Rig rig({.rule = AdamW{}, .shape = {4096}, .precision = kNarrow});
  Values gradient(4096, 1);
  rig.step(gradient);
  for (std::size_t i = 1; i < gradient.size(); i += 2) gradient[i] = 0;
  for (int step = 0; step < 999; ++step) rig.step(gradient);
  const Values before =
      read(strided(static_cast<float*>(rig.weights.view.data) + 1, 1, {2048}, {2}));
  rig.step(gradient);
  CHECK(same_bits(before,
                  read(strided(static_cast<float*>(rig.weights.view.data) + 1, 1, {2048}, {2}))));

  Rig wide({.rule = AdamW{}, .shape = {4096}});
  wide.optimizer.load(saved(rig.optimizer));
  auto* squares = static_cast<float*>(wide.optimizer.state(wide.param)["exp_avg_sq"].data);
  CHECK(std::abs(mean(read(strided(squares + 1, 1, {2048}, {2}))) / 0.368e-3 - 1) < 0.03);
}

TEST_CASE("a run with 8-bit state resumes with the same bits, and a load converts both ways") {
  for (const Rule& rule : kNarrowRules) {
    const Trial trial = {.rule = rule, .shape = {2, 6, 600}, .precision = kNarrow};
    const Values expected = trial.run();
    Rig rig(trial);
    rig.advance(0, 2);
    Bytes stored = saved(rig.optimizer, {.weights = true});
    for (const DType dtype : {DType::i8, DType::f32, DType::bf16, DType::i8}) {
      CAPTURE(rule.index(), dtype);
      Rig next({.rule = rule,
                .shape = trial.shape,
                .precision = {dtype},
                .weight_layout = Layout::column_major});
      next.advance(0, 1);
      next.optimizer.load(stored);
      const bool is_resumed =
          dtype == DType::i8 && stored == saved(rig.optimizer, {.weights = true});
      stored = saved(next.optimizer, {.weights = true});
      next.advance(2, 4);
      CHECK(relative_error(next.weights.values(), expected, trial.start()) <=
            (is_resumed ? 0 : 0.03));
    }
  }
}

TEST_CASE("a damaged code or scale is refused, and nothing changes") {
  Rig rig({.rule = AdamW{}, .shape = {4, 64}, .precision = kNarrow});
  rig.advance(0, 2);
  const Bytes good = saved(rig.optimizer);
  for (const std::size_t from_end : {1, 300, 520, 540}) {
    Bytes bad = good;
    bad[bad.size() - from_end] ^= std::byte{0x40};
    check_error([&] { rig.optimizer.load(bad); }, {"checksum"}, ErrorCode::corrupt);
  }

  Rig small({.rule = Muon{}, .shape = {2, 2}, .precision = kNarrow});
  const auto foreign = [](const std::string& codes, std::uint16_t scale) {
    const std::array<std::uint16_t, 4> data = {scale, scale, 0x0101, 0x0101};
    return safetensors_file(
        R"({"w.momentum_buffer_scales":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]},)"
        R"("w.momentum_buffer_codes":{"dtype":")" +
            codes + R"(","shape":[2,2],"data_offsets":[4,8]}})",
        std::as_bytes(std::span(data)));
  };
  small.optimizer.load(foreign("I8", 0x3F80));
  const Bytes before = saved(small.optimizer);
  for (const std::uint16_t scale : {0xBF80, 0x7F80, 0x7FC0})
    check_error([&] { small.optimizer.load(foreign("I8", scale)); }, {"momentum_buffer_scales"},
                ErrorCode::mismatch);
  check_error([&] { small.optimizer.load(foreign("U8", 0x3F80)); }, {"momentum_buffer_codes", "I8"},
              ErrorCode::mismatch);
  CHECK(saved(small.optimizer) == before);
  CHECK(saved(rig.optimizer) == good);
}

TEST_CASE("8-bit state does not load along other axes") {
  Values weights(64 * 64);
  const auto along = [&](int fan_out) {
    Optimizer optimizer;
    optimizer.add_array(optimizer.add_group(AdamW{}, kNarrow), "w", {weights.data(), {64, 64}},
                        {.fan_out = {fan_out}});
    return optimizer;
  };
  check_error([&] { along(1).load(saved(along(0))); }, {"8-bit", "axes"}, ErrorCode::mismatch);
}

TEST_CASE("sparse rows and the stateless call step 8-bit state as an ordinary step does") {
  const Trial trial = {.rule = AdamW{}, .shape = {3, 70}, .precision = kNarrow};
  Rig sparse(trial);
  const std::array<std::int64_t, 3> rows = {0, 1, 2};
  sparse.optimizer.set_grad_rows(sparse.param, rows, sparse.gradient.view);
  sparse.advance(0, trial.steps);
  CHECK(same_bits(sparse.weights.values(), trial.run()));

  const Tensor weights(trial.shape, trial.start());
  State state(trial.rule, weights.view, kNarrow);
  Bytes memory(state.bytes());
  state.place(memory);
  Bytes scratch(scratch_bytes(trial.rule, weights.view));
  const auto step = [&](int number) {
    return update(trial.rule, weights.view, Tensor(trial.shape, trial.gradient(number)).view, state,
                  scratch, number + 1, {.precision = kNarrow});
  };
  for (int number = 0; number < trial.steps; ++number) step(number);
  CHECK(relative_error(weights.values(), trial.run(), trial.start()) < 0.05);
  state["exp_avg_codes"].strides = {1, 3};
  check_error([&] { step(4); }, {"exp_avg_codes", "rows"});
}

TEST_CASE("the other rules refuse 8-bit state by name, and no view may be i8") {
  for (const auto& named : all_rules()) {
    if (std::holds_alternative<AdamW>(named.rule) || std::holds_alternative<Muon>(named.rule))
      continue;
    check_error([&] { Optimizer().add_group(named.rule, kNarrow); }, {name_of(named.rule), "i8"});
  }
  Rig rig({.rule = AdamW{}, .shape = {4}});
  View codes = rig.gradient.view;
  codes.dtype = DType::i8;
  check_error([&] { rig.optimizer.set_grad(rig.param, codes); }, {"dtype"});
  check_error(
      [&] {
        Rig({.rule = AdamW{}, .shape = {4}, .precision = kNarrow, .weight_type = DType::f64});
      },
      {"i8", "f64"});
}

}  // namespace
}  // namespace test
