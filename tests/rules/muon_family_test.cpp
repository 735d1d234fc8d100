#include <cmath>

#include "support/c_api.h"
#include "support/exact.h"

namespace test {
namespace {

using namespace spanstep;

/// The weights after one step from `start`.
Values stepped(const Muon& rule, const Shape& shape, const Values& gradient,
               const Values& start = {}) {
  Rig rig({rule, shape});
  write(rig.weights.view, start);
  rig.step(gradient);
  return rig.weights.values();
}

TEST_CASE("each scale is applied once, and decay ignores it") {
  const auto norm = [](MuonScale scale, const Shape& shape) {
    return distance(stepped({.lr = 1, .ns_steps = 0, .scale = scale}, shape, gaussian(40000, 1)),
                    {});
  };
  CHECK(std::abs(norm(MuonScale::match_rms, {400, 100}) - 4) < 1e-5);
  CHECK(std::abs(norm(MuonScale::match_rms, {100, 400}) - 4) < 1e-5);
  CHECK(std::abs(norm(MuonScale::spectral, {100, 400}) - 0.5) < 1e-5);
  CHECK(stepped({.lr = 0.5, .weight_decay = 0.5, .scale = MuonScale::match_rms}, {1, 2}, {0, 0},
                {4, 8}) == Values{3, 6});
}

TEST_CASE("without Nesterov the stored momentum is still the average") {
  Rig rig({Muon{.momentum = 0.9, .nesterov = false}, {8, 5}});
  rig.step(Values(40, 1));
  CHECK(read(rig.optimizer.state(rig.param)["momentum_buffer"]) == Values(40, 0.1F));
}

TEST_CASE("five Polar Express steps take [0.007, 1] into [0.86, 1.13], and more converge") {
  for (const std::int64_t columns : {2, 8}) {
    for (int i = 0; i <= 500; ++i) {
      const double sigma = 0.007 * std::pow(1 / 0.007, i / 500.0);
      Values gradient(2 * columns);
      gradient[0] = static_cast<float>(-sigma);
      gradient[columns + 1] = static_cast<float>(std::sqrt(std::max(0.0, 1 - sigma * sigma)));
      Muon rule = {.lr = 1, .momentum = 0, .coefficients = NsPreset::polar_express};
      const float five = stepped(rule, {2, columns}, gradient)[0];
      CAPTURE(sigma, five);
      CHECK((five >= 0.86F && five <= 1.13F));
      rule.ns_steps = 10;
      CHECK(std::abs(stepped(rule, {2, columns}, gradient)[0] - 1) < 1e-4);
    }
  }
}

TEST_CASE("cubic5 takes [0.01, 1] into [0.77, 1.3], where further steps leave it") {
  for (const std::int64_t columns : {2, 8}) {
    for (int i = 0; i <= 200; ++i) {
      const double sigma = 0.01 * std::pow(100, i / 200.0);
      Values gradient(2 * columns);
      gradient[0] = static_cast<float>(-sigma);
      gradient[columns + 1] = static_cast<float>(std::sqrt(std::max(0.0, 1 - sigma * sigma)));
      for (const std::int64_t steps : {5, 9}) {
        const Muon rule = {
            .lr = 1, .momentum = 0, .ns_steps = steps, .coefficients = NsPreset::cubic5};
        const float result = stepped(rule, {2, columns}, gradient)[0];
        CAPTURE(sigma, steps, result);
        CHECK((result >= 0.77F && result <= 1.3001F));
      }
    }
  }
  // Its first step turns negative at 1.0035, which bf16's rounding can reach.
  check_error(
      [] { validate(Muon{.arithmetic = Arithmetic::bf16, .coefficients = NsPreset::cubic5}); },
      {"uphill", "bf16"});
}

TEST_CASE("schatten4 divides by the root of the Gram matrix's norm, plus 1e-7") {
  // Sixteen singular values of 1 have a Schatten 4-norm of 2.
  const auto first_weight = [](float size, std::int64_t steps, Arithmetic arithmetic) {
    Values gradient(640);
    for (int i = 0; i < 16; ++i) gradient[i * 41] = -size;
    return stepped({.lr = 1,
                    .momentum = 0,
                    .ns_steps = steps,
                    .arithmetic = arithmetic,
                    .normalization = NsNormalization::schatten4},
                   {16, 40}, gradient)[0];
  };
  for (const float size : {1e-30F, 1e-7F, 1.0F, 1e18F}) {
    CAPTURE(size);
    const double x = size / (2.0 * size + 1e-7);
    const double stepped_x = 3.4445 * x - 4.7750 * std::pow(x, 3) + 2.0315 * std::pow(x, 5);
    CHECK(std::abs(first_weight(size, 0, Arithmetic::f32) / x - 1) < 8e-7);
    CHECK(std::abs(first_weight(size, 1, Arithmetic::f32) / stepped_x - 1) < 8e-7);
    CHECK(std::abs(first_weight(size, 1, Arithmetic::bf16) / stepped_x - 1) < 8e-3);
  }
  CHECK(first_weight(0, 5, Arithmetic::f32) == 0);
}

TEST_CASE("NorMuon's first step has equal rows and Muon's norm") {
  const Values gradient = gaussian(400, 2);
  const Values even = stepped({.row_norm_beta = 0.95}, {40, 10}, gradient);
  const double norm = distance(stepped({}, {40, 10}, gradient), {});
  for (auto row = even.begin(); row != even.end(); row += 10) {
    CHECK(std::abs(distance({row, row + 10}, {}) * std::sqrt(40) / norm - 1) < 1e-5);
  }
}

TEST_CASE("cautious decay spares weights that the update moves away from zero") {
  const Muon rule = {.lr = 0.5, .weight_decay = 0.5, .ns_steps = 0, .cautious_decay = true};
  CHECK(distance(stepped(rule, {1, 3}, {3, -4, 0}, {4, 4, 4}), {2.7F, 4.4F, 3}) < 1e-5);
}

TEST_CASE("lists of coefficients that cannot work are refused") {
  const auto with = [](const std::vector<NsStep>& steps) { validate(Muon{.coefficients = steps}); };
  check_error([&] { with({}); }, {"coefficients is an empty list"});
  check_error([&] { with({{1, NAN, 0}}); }, {"coefficients is nan"});
  check_error([&] { with({{3.4445, 4.7750, 2.0315}}); }, {"diverge"});
  const auto once = [](const NsStep& step) {
    validate(Muon{.ns_steps = 1, .coefficients = std::vector{step}});
  };
  check_error([&] { once({4.0098, -7.0585, 2.4635}); }, {"uphill", "negative"});
  check_error([&] { once({-1, 0, 0}); }, {"uphill"});
  // Negative only between 0.7064 and 0.7078.
  check_error([&] { once({0.999996, -4, 4}); }, {"uphill"});
  CHECK_NOTHROW(once({1.000004, -4, 4}));
  // The first step is harmless; the second meets the 1.26 that it leaves.
  check_error([&] { with({{3.4445, -4.7750, 2.0315}, {1.2, -1, 0}}); }, {"uphill"});
}

TEST_CASE("NorMuon can be turned on for a group that has parameters") {
  const Muon rule = {.row_norm_beta = 0.9};
  Rig changed({Muon{}, {6, 4}});
  changed.optimizer.set_rule(changed.group, rule);
  changed.advance(0, 4);
  CHECK(same_bits(changed.weights.values(), Trial{rule, {6, 4}}.run()));
}

TEST_CASE("statistics describe the step, and do not change it") {
  for (const auto& [name, rule] : all_rules()) {
    for (const Shape& shape : {Shape{10, 7}, shapes_for(rule).back()}) {
      INFO(name);
      const Trial trial = {.rule = rule,
                           .shape = shape,
                           .options = {.check_finite = false, .threads = 3},
                           .steps = 1};
      Rig rig(trial);
      CHECK(!rig.optimizer.stats(rig.param));
      rig.step(trial.gradient(0), {.collect_stats = true});
      CHECK(same_bits(rig.weights.values(), trial.run()));
      const ParamStats stats = rig.optimizer.stats(rig.param).value();
      const double change = distance(rig.weights.values(), trial.start());
      CHECK(std::abs(stats.grad_norm / distance(trial.gradient(0), {}) - 1) < 1e-6);
      CHECK(std::abs(stats.update_rms * std::sqrt(count_of(shape)) / change - 1) < 1e-6);
      CHECK(std::abs(stats.update_ratio * distance(trial.start(), {}) / change - 1) < 1e-6);
    }
  }
}

TEST_CASE("statistics reach C") {
  Values values = {2, -3};
  const std::array views = {spanstep_flat(&values[0], SPANSTEP_F32, 1),
                            spanstep_flat(&values[1], SPANSTEP_F32, 1)};
  const auto optimizer = create_optimizer();
  ok(spanstep_optimizer_add_group(optimizer.get(), R"({"rule": "critical_momenta", "lr": 0.5})",
                                  nullptr));
  ok(spanstep_optimizer_add_param(optimizer.get(), 0, "w", &views[0], nullptr));
  ok(spanstep_optimizer_set_grad(optimizer.get(), 0, &views[1]));
  spanstep_param_stats stats = {};
  refused(spanstep_optimizer_get_stats(optimizer.get(), 0, &stats), "collect_stats");
  const spanstep_step_options options = {1, 1, 1};
  ok(spanstep_optimizer_step(optimizer.get(), &options, nullptr));
  ok(spanstep_optimizer_get_stats(optimizer.get(), 0, &stats));
  CHECK(stats.grad_norm == 3);
  CHECK(std::abs(stats.update_rms - 2 * stats.update_ratio) < 1e-6);
  CHECK(std::abs(stats.update_rms - (values[0] - 2)) < 1e-6);
}

TEST_CASE("matrices too large for one task follow the formulas, with equal bits on any threads") {
  const std::vector<std::pair<Muon, Shape>> cases = {
      {Muon{.ns_steps = 5}, {528, 515}},
      {Muon{.coefficients = NsPreset::polar_express}, {2051, 130}},
      {Muon{.ns_steps = 5, .head_splits = 2, .row_norm_beta = 0.9}, {140, 3900}}};
  for (const auto& [rule, shape] : cases) {
    Trial trial = {.rule = rule, .shape = shape, .steps = count_of(shape) < 300000 ? 1 : 2};
    const Values exact = exact_training(trial);
    for (const Isa isa : available_isas()) {
      INFO(shape[0] << " by " << shape[1] << " on " << name_of(isa));
      trial.options = {.threads = 1, .isa = isa};
      trial.weight_layout = Layout::row_major;
      const Values alone = trial.run();
      CHECK(relative_error(alone, exact, trial.start()) < tolerance_of(rule));
      trial.options.threads = 3;
      trial.weight_layout = Layout::column_major;
      CHECK(relative_error(trial.run(), exact, trial.start()) < tolerance_of(rule));
      trial.weight_layout = Layout::row_major;
      CHECK(same_bits(trial.run(), alone));
    }
  }
}

}  // namespace
}  // namespace test
