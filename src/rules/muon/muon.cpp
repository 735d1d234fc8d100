#include <algorithm>

#include "base/fail.h"
#include "engine/method.h"

namespace spanstep::internal {
namespace {

constexpr std::array<NsStep, 1> kJordan = {{{3.4445, -4.7750, 2.0315}}};

/// Amsel, Persson, Musco and Gower, arXiv 2505.16932. All but the last, which converges, are
/// stretched by 1%: otherwise they diverge just above a singular value of 1.
constexpr auto kPolarExpress = [] {
  std::array<NsStep, 8> steps = {{{8.287212018, -23.595886519, 17.300387313},
                                  {4.107059112, -2.947849917, 0.544843108},
                                  {3.948690853, -2.908902116, 0.551819139},
                                  {3.318419657, -2.488488024, 0.510048940},
                                  {2.300652020, -1.668903985, 0.418807312},
                                  {1.891301408, -1.267995827, 0.376804089},
                                  {1.875001481, -1.250001645, 0.375000165},
                                  {1.875, -1.25, 0.375}}};
  for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
    double stretch = 1.01;
    for (double& coefficient : steps[i]) {
      coefficient /= stretch;
      stretch *= 1.01 * 1.01;
    }
  }
  return steps;
}();

std::span<const NsStep> polynomials_of(const NsCoefficients& coefficients) {
  if (coefficients.list) return *coefficients.list;
  if (coefficients.preset == NsPreset::jordan) return kJordan;
  return kPolarExpress;
}

/// By `MuonScale`.
constexpr std::array<double (*)(double, double), 3> kScales = {
    [](double rows, double columns) { return std::sqrt(std::max(1.0, rows / columns)); },
    [](double rows, double columns) { return 0.2 * std::sqrt(std::max(rows, columns)); },
    [](double rows, double columns) { return std::sqrt(rows / columns); }};

}  // namespace

Fields fields_of(Muon& rule) {
  static constexpr std::array kScaleNames = {"original", "match_rms", "spectral"};
  return {{"lr", &rule.lr},
          {"momentum", &rule.momentum, kBelowOne},
          {"weight_decay", &rule.weight_decay},
          {"ns_steps", &rule.ns_steps, kIterationSteps},
          {"head_splits", &rule.head_splits, at_least(1)},
          {"arithmetic", Choice(&rule.arithmetic, kArithmeticNames)},
          {"nesterov", &rule.nesterov},
          {"scale", Choice(&rule.scale, kScaleNames)},
          {"coefficients", &rule.coefficients, between(-1e6, 1e6)},
          {"row_norm_beta", &rule.row_norm_beta, kBelowOne},
          {"cautious_decay", &rule.cautious_decay}};
}

void check_convergence(const Muon& rule) {
  const auto& list = rule.coefficients.list;
  // Rounding leaves a normalized matrix with singular values a little above 1.
  const double top = rule.arithmetic == Arithmetic::bf16 ? 1.005 : 1 + 1e-6;
  for (int sample = 1; list && sample <= 64; ++sample) {
    const double start = top * sample / 64;
    double x = start;
    for (std::int64_t step = 0; step < rule.ns_steps; ++step) {
      const auto [a, b, c] = (*list)[std::min(step, std::ssize(*list) - 1)];
      x *= a + x * x * (b + x * x * c);
      if (std::abs(x) > 100) {
        fail("muon: the coefficients diverge: step ", step + 1, " takes a singular value of ",
             start, " to ", x);
      }
    }
  }
}

Method method_of(const Muon& rule) {
  return {.unit = Method::Unit::piece,
          .first = kMomentum,
          .iteration = {.head_splits = rule.head_splits,
                        .steps = rule.ns_steps,
                        .polynomials = polynomials_of(rule.coefficients),
                        .round_bf16 = rule.arithmetic == Arithmetic::bf16,
                        .norm_added = 1e-7,
                        .scale = kScales[static_cast<std::size_t>(rule.scale)],
                        .row_norm_beta = rule.row_norm_beta}};
}

kernels::Coefficients coefficients_of(const Muon& rule, const StepContext& context) {
  const double lr = rule.lr * context.lr_scale;
  kernels::Coefficients c = descent(lr, lr * rule.weight_decay);
  c.first = average_with(rule.momentum);
  c.second = average_with(rule.nesterov ? rule.momentum : 1);
  c.round_bf16 = rule.arithmetic == Arithmetic::bf16;
  c.cautious = rule.cautious_decay;
  return c;
}

}  // namespace spanstep::internal
