// Muon with `Arithmetic::i16`. The suites that run over all rules have it too.
#include <cmath>
#include <iostream>

#include "support/c_api.h"
#include "support/exact.h"
#include "support/executors.h"
#include "support/gradients.h"

namespace test {
namespace {

using namespace spanstep;

const Muon kJordan = {.arithmetic = Arithmetic::i16};
const Muon kExpress = {.arithmetic = Arithmetic::i16, .coefficients = NsPreset::polar_express};
const Muon kCubic = {.arithmetic = Arithmetic::i16, .coefficients = NsPreset::cubic5};
const Muon kFourSteps = {
    .ns_steps = 4, .arithmetic = Arithmetic::i16, .normalization = NsNormalization::schatten4};

/// Returns the largest error. The baseline has no integer kernels.
double check_update(const Muon& rule, const Shape& shape, const Values& values) {
  const Values exact = exact_training(rule, shape, Values(values.size()), {values});
  const Tensor gradient(shape, values);
  double largest = 0;
  for (const Isa isa : available_isas()) {
    if (isa == Isa::baseline && available_isas().size() > 1) continue;
    CAPTURE(shape, rule.coefficients.preset, rule.ns_steps, name_of(isa));
    const double error = relative_error(update_of(rule, gradient, shape, {.isa = isa}), exact, {});
    CHECK(error < tolerance_of(rule));
    largest = std::max(largest, error);
  }
  return largest;
}

TEST_CASE("integers follow the formulas on every kind of gradient") {
  for (const Shape& shape : {Shape{1, 1}, Shape{96, 96}, Shape{99, 263}}) {
    for (const Kind kind : kKinds) {
      CAPTURE(kind);
      const Values values = gradient_of(kind, shape);
      for (const Muon& rule : {kJordan, kExpress, kCubic, kFourSteps})
        check_update(rule, shape, values);
    }
  }
}

TEST_CASE("integers follow the formulas over several runs and stretches of the depth") {
  check_update(kFourSteps, {273, 257}, gradient_of(Kind::gaussian, {273, 257}));
  check_update(kExpress, {96, 2101}, gradient_of(Kind::few_values, {96, 2101}));
}

TEST_CASE("integers follow the formulas where rows and columns differ vastly in size") {
  const Shape shape = {200, 100};
  Values values = gaussian(count_of(shape), 1);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = std::ldexp(values[i], -static_cast<int>(i / 100 / 2 + i % 100));
  check_update(kJordan, shape, values);
  check_update(kJordan, shape, gaussian(count_of(shape), 1, 1e-25F));
  check_update(kFourSteps, shape, gaussian(count_of(shape), 1, 1e-25F));
  check_update(kJordan, shape, gaussian(count_of(shape), 1, 1e18F));
  CHECK(update_of(kFourSteps, Tensor(shape), shape) == Values(values.size()));
}

TEST_CASE("a matrix that all threads share gets the same bits from integers") {
  const Shape shape = {1900, 141};
  const Tensor gradient(shape, gaussian(count_of(shape), 1));
  const Values alone = update_of(kJordan, gradient, shape);
  ShuffledExecutor shuffled;
  CHECK(same_bits(update_of(kJordan, gradient, shape, {.threads = 3}), alone));
  CHECK(same_bits(update_of(kJordan, gradient, shape, {.executor = &shuffled}), alone));
}

TEST_CASE("integers are used from a short side of 96, except by the baseline") {
  for (const Isa isa : available_isas()) {
    for (const Shape& shape : {Shape{95, 100}, Shape{100, 96}}) {
      CAPTURE(name_of(isa), shape);
      const Tensor gradient(shape, gaussian(count_of(shape), 1));
      CHECK(same_bits(update_of(kJordan, gradient, shape, {.isa = isa}),
                      update_of(Muon{}, gradient, shape, {.isa = isa})) ==
            (isa == Isa::baseline || shape[0] == 95));
    }
  }
}

TEST_CASE("a group can turn to integers between steps") {
  Rig changed({Muon{.lr = 0}, {170, 100}});
  Rig always({Muon{.lr = 0, .arithmetic = Arithmetic::i16}, {170, 100}});
  for (Rig* rig : {&changed, &always}) {
    rig->advance(0, 1);
    rig->optimizer.set_rule(rig->group, kJordan);
    rig->advance(1, 2);
  }
  CHECK(same_bits(changed.snapshot(), always.snapshot()));
}

TEST_CASE("without the guard, integers do not hide a NaN") {
  const Shape shape = {170, 100};
  Values values = gaussian(count_of(shape), 1);
  values[777] = NAN;
  const Values weights = update_of(kJordan, Tensor(shape, values), shape, {.check_finite = false});
  CHECK(std::ranges::all_of(weights, [](float weight) { return std::isnan(weight); }));
}

TEST_CASE("only Muon and its recipe take i16") {
  const std::string choices = "must be one of: f32, bf16";
  check_error([] { validate(AdamCM{.arithmetic = Arithmetic::i16}); }, {"arithmetic", choices});
  check_error([] { rules_of(recipes::AdamCM{.arithmetic = Arithmetic::i16}); },
              {"arithmetic", choices});
  CHECK_NOTHROW(rules_of(recipes::OfficialMuonWithAuxAdam{.arithmetic = Arithmetic::i16}));
  const auto optimizer = create_optimizer();
  const auto add = [&](const char* json) {
    return spanstep_optimizer_add_group(optimizer.get(), json, nullptr);
  };
  refused(add(R"({"rule": "adam_cm", "arithmetic": "i16"})"), "\"i16\", but " + choices);
  ok(add(R"({"rule": "muon", "arithmetic": "i16", "normalization": "schatten4",
             "coefficients": "cubic5"})"));
}

// Takes minutes, and runs only when it is named. It prints the manual's figures.
TEST_CASE("integers follow the formulas at the sizes of real models", "[.large]") {
  for (const Shape& shape : {Shape{768, 768}, Shape{4096, 1024}, Shape{96, 200003}}) {
    double jordan = 0;
    double polar_express = 0;
    for (const Kind kind : kKinds) {
      CAPTURE(kind);
      const Values values = gradient_of(kind, shape);
      jordan = std::max(jordan, check_update(kJordan, shape, values));
      polar_express = std::max(polar_express, check_update(kExpress, shape, values));
    }
    std::cout << shape[0] << " by " << shape[1] << ": " << jordan << " with jordan, "
              << polar_express << " with polar_express\n";
  }
}

}  // namespace
}  // namespace test
