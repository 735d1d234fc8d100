// Float64 weights and gradients.
#include <cmath>

#include "support/catch.h"
#include "support/checkpoints.h"
#include "support/exact.h"

namespace test {
namespace {

using namespace spanstep;

Trial in_double(const Rule& rule, const Shape& shape) {
  return {.rule = rule, .shape = shape, .weight_type = DType::f64, .gradient_type = DType::f64};
}

Doubles trained(const Trial& trial) {
  Rig rig(trial);
  rig.advance(0, trial.steps);
  CHECK(rig.weights.fences_intact());
  return read_doubles(rig.weights.view);
}

double error_of(const Doubles& got, const Doubles& want, const Values& start) {
  double error = 0;
  double change = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error += (got[i] - want[i]) * (got[i] - want[i]);
    change += (want[i] - start[i]) * (want[i] - start[i]);
  }
  return std::sqrt(error / change);
}

TEST_CASE(
    "rules that compute in double follow the formulas to 1e-12, and the others as in float32") {
  for (const auto& [name, rule] : all_rules()) {
    if (imitates_bf16(rule)) continue;
    const bool is_wide = takes_flat(rule) && !std::holds_alternative<AdamCM>(rule) &&
                         !std::holds_alternative<CustomRule>(rule);
    std::vector<Shape> shapes = {{2, 1}, {3, 18, 37}, {270, 131}};
    if (takes_flat(rule)) shapes.push_back({77});
    for (const Shape& shape : shapes) {
      Trial trial = in_double(rule, shape);
      const Doubles exact = exact_doubles(trial);
      for (const Isa isa : available_isas()) {
        INFO(name << " on " << name_of(isa) << ", " << count_of(shape) << " values");
        trial.options.isa = isa;
        CHECK(error_of(trained(trial), exact, trial.start()) <
              (is_wide ? 1e-12 : tolerance_of(rule)));
      }
    }
  }
}

TEST_CASE("threads, layouts and the gradient's type do not matter to float64 weights") {
  for (const auto& [name, rule] : all_rules()) {
    Trial trial = in_double(rule, {2, 130, 135});
    trial.steps = 2;
    trial.is_coarse = true;
    const Doubles expected = trained(trial);
    for (std::size_t i = 0; i < kLayouts.size(); ++i) {
      INFO(name << ", layout " << i);
      trial.options.threads = 3;
      trial.weight_layout = kLayouts[i];
      trial.gradient_layout = kLayouts[(i + 1) % kLayouts.size()];
      trial.gradient_type = DType(i % 4);
      // Adafactor's sums follow the memory.
      CHECK(error_of(trained(trial), expected, trial.start()) <=
            (std::holds_alternative<Adafactor>(rule) ? 1e-13 : 0));
    }
  }
}

TEST_CASE("a change far below float32's spacing reaches float64 weights, and their average") {
  for (auto [name, rule] : all_rules()) {
    INFO(name);
    const bool averages = !std::holds_alternative<ScheduleFreeAdamW>(rule);
    std::visit(
        [&](auto& own) {
          if (averages) own.average_decay = 0.5;
        },
        rule);
    Rig rig(in_double(rule, {4, 9}));
    write(rig.weights.view, Values(36, 1));
    rig.step(gaussian(36, 1), {.lr_scale = 1e-9, .collect_stats = true});
    const double moved = std::abs(read_doubles(rig.weights.view)[5] - 1);
    CHECK((moved > 0 && moved < 1e-8));
    CHECK(rig.optimizer.stats(rig.param).value_or(ParamStats()).update_rms > 0);
    Doubles average(36);
    rig.optimizer.average(rig.param, matrix(average.data(), 4, 9));
    CHECK(std::abs(average[5] - read_doubles(rig.weights.view)[5]) < 1e-15);
  }
}

TEST_CASE("the guard's limit is that of the arithmetic") {
  const auto applies = [](const Rule& rule, DType weights, double value, double grad_scale = 1) {
    Rig rig({.rule = rule, .shape = {2, 2}, .weight_type = weights, .gradient_type = DType::f64});
    *static_cast<double*>(rig.gradient.view.data) = value;
    const bool applied = rig.optimizer.step({.grad_scale = grad_scale}).applied;
    CHECK(all_finite(rig.weights.values()));
    return applied;
  };
  CHECK(applies(AdamW{}, DType::f64, 1e150));
  CHECK(!applies(AdamW{}, DType::f64, 1e160));
  CHECK(!applies(AdamW{}, DType::f64, NAN));
  CHECK(applies(Muon{}, DType::f64, 1e19));
  CHECK(!applies(Muon{}, DType::f64, 1e20));
  CHECK(!applies(AdamW{}, DType::f32, 1e20));
  CHECK(!applies(AdamW{}, DType::f32, 1e39, 1e-30));
}

TEST_CASE("float64 state resumes with the same bits, and loads into float32") {
  const Trial trial = in_double(AdamW{}, {300, 250});
  Rig first(trial);
  first.advance(0, 2);
  Rig second(trial);
  second.optimizer.load(saved(first.optimizer, {.weights = true}), {.weights = true});
  second.advance(2, trial.steps);
  CHECK(bool(read_doubles(second.weights.view) == trained(trial)));
  Rig narrow({AdamW{}, trial.shape});
  narrow.optimizer.load(saved(first.optimizer));
  CHECK(same_bits(state_of(narrow.optimizer), state_of(first.optimizer)));
}

TEST_CASE("where float64 is not taken, the error says so") {
  Doubles values(64);
  Values floats(64);
  check_error([&] { static_cast<void>(Lut().pack(matrix(values.data(), 2, 32))); },
              {"f64", "only the optimizers"});
  KvCache cache({.kv_heads = 1, .head_dim = 64});
  check_error([&] { cache.append(stack(values.data(), 1, 1, 64), stack(floats.data(), 1, 1, 64)); },
              {"keys", "f64"});
  Optimizer optimizer;
  check_error([&] { optimizer.add(optimizer.add_group(AdamW{}, {DType::bf16}), "w", values); },
              {"state_dtype", "f64"});
  const ParamId param = optimizer.add(optimizer.add_group(AdamW{}), "w", values);
  check_error([&] { optimizer.set_output(param, floats); }, {"output", "f64"});
}

}  // namespace
}  // namespace test
