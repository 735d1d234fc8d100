// Muon's direct method. The suites that run over all rules have it too.
#include <cmath>
#include <iostream>

#include "engine/scratch.h"
#include "support/c_api.h"
#include "support/exact.h"
#include "support/executors.h"
#include "support/gradients.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

const Muon kFloats = {.arithmetic = Arithmetic::f32};
const Muon kIntegers = {.arithmetic = Arithmetic::i16, .method = MuonMethod::direct};
const Muon kOnePole = {.arithmetic = Arithmetic::i16, .method = MuonMethod::direct, .poles = 1};

/// Rounding errors reach the directions that a gradient of low rank lacks, and are magnified there
/// as small singular values are.
double bound_of(const Muon& rule, Kind kind) {
  if (rule.arithmetic == Arithmetic::f32) return 3e-3;
  return kind < Kind::power_law ? 0.1 : 0.01;
}

/// Returns the largest error. `is_large` leaves out all instruction sets but the fastest.
double check_update(const Muon& rule, const Shape& shape, const Values& values, double bound,
                    bool is_large = false) {
  const Values exact = exact_training(rule, shape, Values(values.size()), {values});
  const Tensor gradient(shape, values);
  double largest = 0;
  for (const Isa isa : available_isas()) {
    if (is_large && isa != available_isas().back()) continue;
    CAPTURE(shape, rule.arithmetic, rule.poles, name_of(isa));
    const double error = relative_error(update_of(rule, gradient, shape, {.isa = isa}), exact, {});
    CHECK(error < bound);
    largest = std::max(largest, error);
  }
  return largest;
}

double check_kind(const Muon& rule, const Shape& shape, Kind kind, bool is_large = false) {
  CAPTURE(kind);
  return check_update(rule, shape, gradient_of(kind, shape), bound_of(rule, kind), is_large);
}

TEST_CASE("the direct method follows its formula on every kind of gradient") {
  for (const Shape& shape : {Shape{1, 1}, Shape{33, 33}, Shape{99, 163}}) {
    for (const Kind kind : kKinds) {
      for (const Muon& rule : {kFloats, kIntegers, kOnePole}) check_kind(rule, shape, kind);
    }
  }
}

TEST_CASE("the direct method follows its formula with every width of band, and on long sides") {
  check_kind(kFloats, {161, 161}, Kind::gaussian);
  check_kind(kIntegers, {530, 547}, Kind::outliers, true);
  check_kind(kIntegers, {96, 2101}, Kind::few_values, true);
  for (const Shape& shape : {Shape{3, 70001}, Shape{70001, 1}, Shape{9001, 17}}) {
    check_kind(kFloats, shape, Kind::constant, true);
    check_kind(Muon{.arithmetic = Arithmetic::f32, .row_norm_beta = 0.9}, shape, Kind::gaussian,
               true);
  }
}

TEST_CASE("the direct method takes finite gradients of any size") {
  const Shape shape = {130, 100};
  for (const Muon& rule : {kFloats, kIntegers}) {
    for (const float spread : {1e-25F, 1e-9F, 1e9F, 1e18F})
      check_update(rule, shape, gaussian(count_of(shape), 1, spread), 1e-3, true);
    CHECK(update_of(rule, Tensor(shape), shape) == Values(count_of(shape)));

    // The guard would refuse these, as their squares are not finite.
    const Values values = gaussian(count_of(shape), 1, 5e37F);
    const Values got = update_of(rule, Tensor(shape, values), shape, {.check_finite = false});
    CHECK(relative_error(got, exact_training(rule, shape, Values(values.size()), {values}), {}) <
          1e-3);
  }
}

TEST_CASE("integers follow the formula where rows and columns differ vastly in size") {
  const Shape shape = {200, 100};
  Values values = gaussian(count_of(shape), 1);
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = std::ldexp(values[i], -static_cast<int>(i / 100 / 2 + i % 100));
  check_update(kIntegers, shape, values, 0.01);
}

TEST_CASE(
    "blocks of equal values, the worst kind of gradient known, stay within the manual's bounds") {
  for (const std::int64_t side : {48, 130}) {
    const Shape shape = {2 * side, 2 * side};
    Values values(count_of(shape));
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      const std::int64_t entry = 1 + 2 * (i / (2 * side) / side) + i % (2 * side) / side;
      values[i] = static_cast<float>(entry);
    }
    check_update(kIntegers, shape, values, 0.044);
    check_update(kFloats, shape, values, 0.019);
  }
}

TEST_CASE("the instruction set and the short side alone decide where integers are used") {
  for (const Isa isa : available_isas()) {
    for (const std::int64_t side : {95, 96, 255, 256}) {
      CAPTURE(name_of(isa), side);
      const Shape shape = {300, side};
      const Tensor gradient(shape, gaussian(count_of(shape), 1));
      const auto takes_integers = [&](const Muon& rule) {
        return !same_bits(update_of(rule, gradient, shape, {.isa = isa}),
                          update_of(kFloats, gradient, shape, {.isa = isa}));
      };
      CHECK(takes_integers(kIntegers) == (isa != Isa::baseline && side >= 96));
      CHECK(takes_integers({}) ==
            (isa == Isa::avx512 ? side >= 96 : isa == Isa::avx2 && side >= 256));
    }
  }
}

TEST_CASE("only Muon and its recipe take i16") {
  const std::string choices = "must be one of: f32, bf16";
  check_error([] { validate(AdamCM{.arithmetic = Arithmetic::i16}); }, {"arithmetic", choices});
  check_error([] { rules_of(recipes::AdamCM{.arithmetic = Arithmetic::i16}); },
              {"arithmetic", choices});
  CHECK_NOTHROW(rules_of(recipes::OfficialMuonWithAuxAdam{.arithmetic = Arithmetic::i16}));
  refused(spanstep_optimizer_add_group(create_optimizer().get(),
                                       R"({"rule": "adam_cm", "arithmetic": "i16"})", nullptr),
          "\"i16\", but " + choices);
}

TEST_CASE("without the guard, the direct method does not hide a NaN") {
  const Shape shape = {130, 100};
  Values values = gaussian(count_of(shape), 1);
  values[777] = NAN;
  for (const Muon& rule : {kFloats, kIntegers}) {
    const Values weights = update_of(rule, Tensor(shape, values), shape, {.check_finite = false});
    CHECK(std::ranges::all_of(weights, [](float weight) { return std::isnan(weight); }));
  }
}

TEST_CASE("a matrix that all threads share gets the same bits from the direct method") {
  const Shape shape = {290, 1100};
  const Tensor gradient(shape, gaussian(count_of(shape), 1));
  const Values alone = update_of(kIntegers, gradient, shape);
  ShuffledExecutor shuffled;
  CHECK(same_bits(update_of(kIntegers, gradient, shape, {.threads = 2}, Layout::column_major),
                  alone));
  CHECK(same_bits(update_of(kIntegers, gradient, shape, {.executor = &shuffled}), alone));
  CHECK(shuffled.phases > 10);
}

TEST_CASE("many large matrices run side by side, with the bits that each gets alone") {
  const Shape stack = {12, 8300, 32};
  const Tensor gradient(stack, gaussian(count_of(stack), 1));
  ShuffledExecutor shuffled;
  CHECK(
      same_bits(update_of(kFloats, gradient, stack, {.check_finite = false, .executor = &shuffled}),
                update_of(kFloats, gradient, stack)));
  CHECK(shuffled.phases == 1);
}

TEST_CASE("on GPT-2 small, scratch stays under 60 MB on two threads and under the state on any") {
  for (const Muon& rule : {kFloats, kIntegers}) {
    internal::ScratchNeeds needs;
    for (int layer = 0; layer < 12; ++layer) {
      for (const auto& [rows, columns] :
           {std::pair{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}})
        needs.add(rule, matrix(static_cast<const float*>(nullptr), rows, columns));
    }
    CHECK(needs.bytes(2) < 60'000'000);
    for (int workers = 1; workers <= 128; ++workers)
      CHECK(needs.bytes(workers) <= sizeof(float) * 12 * 12 * 768 * 768);
  }
}

TEST_CASE("a run can change its method between steps, and across a checkpoint") {
  const Shape shape = {170, 100};
  const ScratchFolder folder;
  Rig changed({Muon{.lr = 0, .method = MuonMethod::newton_schulz}, shape});
  Rig always({Muon{.lr = 0, .method = MuonMethod::direct}, shape});
  Rig resumed({kIntegers, shape});
  changed.advance(0, 1);
  always.advance(0, 1);
  changed.optimizer.save(folder.path / "run");
  resumed.optimizer.load(folder.path / "run", {.keep_options = true});
  for (Rig* rig : {&changed, &always, &resumed}) {
    if (rig != &resumed) rig->optimizer.set_rule(rig->group, kIntegers);
    rig->advance(1, 2);
  }
  CHECK(same_bits(changed.snapshot(), always.snapshot()));
  CHECK(same_bits(resumed.snapshot(), always.snapshot()));
}

TEST_CASE("an option that the method would ignore is refused by its name") {
  const auto optimizer = create_optimizer();
  const auto add = [&](const std::string& options) {
    const std::string json = R"({"rule": "muon", )" + options + "}";
    return spanstep_optimizer_add_group(optimizer.get(), json.c_str(), nullptr);
  };
  const std::string direct = R"("method": "direct", )";
  refused(add(direct + R"("ns_steps": 4)"), "ns_steps is only for method newton_schulz");
  refused(add(direct + R"("coefficients": "cubic5")"), "coefficients is only for");
  refused(add(direct + R"("coefficients": [[1.5, -0.5, 0]])"), "coefficients is only for");
  refused(add(direct + R"("normalization": "schatten4")"), "normalization is only for");
  refused(add(direct + R"("arithmetic": "bf16")"), "arithmetic bf16 is only for");
  refused(add(direct + R"("poles": 3)"), "poles is 3");
  refused(add(R"("poles": 1, "ns_steps": 5)"), "poles is only for method direct");
  ok(add(direct + R"("poles": 1, "arithmetic": "i16")"));
}

TEST_CASE("Muon's recipe passes the method on") {
  using recipes::OfficialMuonWithAuxAdam;
  const auto rule_of = [](const Recipe& recipe) { return std::get<Muon>(rules_of(recipe).matrix); };
  const Muon direct = rule_of(OfficialMuonWithAuxAdam{.method = MuonMethod::direct, .poles = 1});
  CHECK((direct.method == MuonMethod::direct && direct.poles == 1));
  CHECK(
      rule_of(OfficialMuonWithAuxAdam{.normalization = NsNormalization::schatten4}).normalization ==
      NsNormalization::schatten4);
  check_error(
      [&] { rule_of(OfficialMuonWithAuxAdam{.ns_steps = 4, .method = MuonMethod::direct}); },
      {"ns_steps", "direct"});
}

TEST_CASE("a momentum that fades away stops taking full steps, whichever norm divides it") {
  const auto full_steps = [](Muon rule) {
    rule.weight_decay = 0;
    Rig rig({rule, {16, 24}});
    rig.step(gaussian(count_of(rig.trial.shape), 1));
    const double full = distance(rig.weights.values(), rig.trial.start());
    for (int steps = 0;; ++steps) {
      const Values before = rig.weights.values();
      rig.step(Values(before.size()));
      if (distance(rig.weights.values(), before) < full / 2) return steps;
    }
  };
  const int usual = full_steps({.method = MuonMethod::newton_schulz});
  CHECK(std::abs(full_steps({.normalization = NsNormalization::schatten4}) - usual) < 10);
  CHECK(std::abs(full_steps(kFloats) - usual) < 10);
}

// Takes minutes, and runs only when it is named. It prints the manual's figures.
TEST_CASE("the direct method follows its formula at the sizes of real models", "[.large]") {
  for (const Shape& shape : {Shape{768, 768}, Shape{3072, 768}}) {
    for (const Muon& rule : {kFloats, kIntegers}) {
      std::array<double, 2> largest = {};
      for (const Kind kind : kKinds) {
        double& error = largest[kind < Kind::power_law ? 1 : 0];
        error = std::max(error, check_kind(rule, shape, kind, true));
      }
      std::cout << shape[0] << " by " << shape[1]
                << (rule.arithmetic == Arithmetic::f32 ? " in f32: " : " in i16: ") << largest[0]
                << " at full rank, " << largest[1] << " at low rank\n";
    }
  }
}

// At this side the model in double would take hours. A reflection's singular values are all 1.
TEST_CASE("the direct method inverts a side of 8,192", "[.large]") {
  constexpr std::int64_t kSide = 8192;
  const Values normal = gaussian(kSide, 1);
  const double squared = std::pow(distance(normal, Values(kSide)), 2);
  // Rows of very different lengths keep the singular values known, and G far from diagonal.
  Values values(kSide * kSide);
  Values expected(values.size());
  const auto singular = [](std::int64_t row) {
    return 1 / std::sqrt(static_cast<double>(row + 1));
  };
  double fourth = 0;
  for (std::int64_t i = 0; i < kSide; ++i) fourth += std::pow(singular(i), 4);
  for (std::int64_t i = 0; i < kSide; ++i) {
    const double x = singular(i) / std::pow(fourth, 0.25);
    const double y =
        x * (0.961940 + 9.21883e-3 / (x * x + 1.89608e-5) + 0.185278 / (x * x + 9.18606e-3));
    for (std::int64_t j = 0; j < kSide; ++j) {
      const double reflection = (i == j ? 1 : 0) - 2.0 * normal[i] * normal[j] / squared;
      values[i * kSide + j] = static_cast<float>(singular(i) * reflection);
      expected[i * kSide + j] = static_cast<float>(-kIntegers.lr * y * reflection);
    }
  }
  const Shape shape = {kSide, kSide};
  CHECK(relative_error(update_of(kIntegers, Tensor(shape, values), shape, {}), expected, {}) <
        0.01);
}

}  // namespace
}  // namespace test
