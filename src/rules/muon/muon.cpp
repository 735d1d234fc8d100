#include <cmath>

#include "engine/typed_rule.h"
#include "rules/arithmetic.h"
#include "rules/muon/matrix_rule.h"
#include "rules/muon/method.h"
#include "rules/muon/polynomials.h"

namespace spanstep::internal {
namespace {

/// By `MuonScale`.
constexpr std::array<double (*)(double, double), 3> kScales = {
    [](double rows, double columns) { return std::sqrt(std::max(1.0, rows / columns)); },
    [](double rows, double columns) { return 0.2 * std::sqrt(std::max(rows, columns)); },
    [](double rows, double columns) { return std::sqrt(rows / columns); }};

}  // namespace

template <>
class Definition<Muon> final : public TypedRule<Muon, MatrixRule> {
 public:
  constexpr Definition() : TypedRule("muon") {}

  Fields fields(Muon& rule) const override {
    static constexpr std::array kScaleNames = {"original", "match_rms", "spectral"};
    return {{"lr", &rule.lr},
            {"momentum", &rule.momentum, kBelowOne},
            {"weight_decay", &rule.weight_decay},
            {"ns_steps", &rule.ns_steps, kIterationSteps},
            {"head_splits", &rule.head_splits, at_least(1)},
            {"arithmetic", Choice(&rule.arithmetic, kArithmeticNames)},
            {"nesterov", &rule.nesterov},
            {"scale", Choice(&rule.scale, kScaleNames)},
            {"coefficients",
             PresetOrList{{&rule.coefficients.preset, kNsPresetNames}, &rule.coefficients.list},
             between(-1e6, 1e6)},
            {"row_norm_beta", &rule.row_norm_beta, kBelowOne},
            {"cautious_decay", &rule.cautious_decay},
            {"normalization", Choice(&rule.normalization, kNormalizationNames)},
            {"method", Choice(&rule.method, kMethodNames)},
            {"poles", &rule.poles, kPoleCounts}};
  }

  StateSpecs state(const Muon& rule, int /*rank*/) const override {
    StateSpecs specs = {StateSpec{.name = "momentum_buffer",
                                  .narrow = {"momentum_buffer_codes", "momentum_buffer_scales"}}};
    if (rule.row_norm_beta) {
      specs[1] = {.name = "row_second_moment",
                  .axes = StateSpec::Axes::flat_rows,
                  .storage = StateSpec::Storage::precise,
                  .is_square = true};
    }
    return specs;
  }

  void check(const Muon& rule) const override { check_method(rule); }

  void check_sides(const Muon& rule, const Extents& whole, const Subject& weights) const override {
    const std::int64_t splits = rule.head_splits;
    if (whole[1] % splits != 0)
      fail(weights, ": head_splits is ", splits, ", but must divide the ", whole[1], " rows");
  }

  Orthogonalization method(const Rule& options) const override {
    const auto& rule = options_of(options);
    return {.head_splits = rule.head_splits,
            .iteration = iteration_of(rule),
            .poles = iterates(rule) ? 0 : static_cast<int>(rule.poles),
            .arithmetic = rule.arithmetic,
            .norm_added = 1e-7,
            .scale = kScales[static_cast<std::size_t>(rule.scale)],
            .row_norm_beta = rule.row_norm_beta};
  }

  void set_scalars(const Muon& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double lr = rule.lr * step.lr_scale;
    scalars.set(
        kernels::Descent::by(lr, lr * rule.weight_decay),
        kernels::MuonScalars{.momentum = kernels::Average::with(rule.momentum),
                             .blend = kernels::Average::with(rule.nesterov ? rule.momentum : 1),
                             .round_bf16 = rule.arithmetic == Arithmetic::bf16,
                             .cautious = rule.cautious_decay});
  }
};

template const RuleDefinition& definition_for<Muon>();

}  // namespace spanstep::internal
