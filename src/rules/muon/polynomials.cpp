#include "rules/muon/polynomials.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"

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

/// arXiv 2606.00371.
constexpr std::array<NsStep, 5> kCubic5 = {{{3.3656576, -3.3420992, 0},
                                            {2.5744352, -1.4957376, 0},
                                            {2.5368962, -1.4312570, 0},
                                            {2.4418906, -1.2764040, 0},
                                            {2.2230472, -0.9630650, 0}}};

struct Interval {
  double low = 0;
  double high = 0;
};

/// All that a step makes of `values`, which include 0. The extremes are at its ends, or
/// where the derivative a + 3b x^2 + 5c x^4 is zero; samples would miss a narrow dip.
Interval image(const NsStep& step, const Interval& values) {
  const auto [a, b, c] = step;
  Interval result;
  const auto include = [&](double x) {
    if (x < values.low || x > values.high) return;
    const double y = x * (step[0] + x * x * (step[1] + x * x * step[2]));
    result = {std::min(result.low, y), std::max(result.high, y)};
  };
  include(values.low);
  include(values.high);
  const double discriminant = 9 * b * b - 20 * a * c;
  if (discriminant < 0) return result;
  const double q = -(3 * b + std::copysign(std::sqrt(discriminant), b)) / 2;
  for (const double square : {c == 0 ? 0 : q / (5 * c), q == 0 ? 0 : a / q}) {
    if (square <= 0) continue;
    include(std::sqrt(square));
    include(-std::sqrt(square));
  }
  return result;
}

}  // namespace

std::span<const NsStep> polynomials_of(const NsCoefficients& coefficients) {
  if (coefficients.list) return *coefficients.list;
  if (coefficients.preset == NsPreset::polar_express) return kPolarExpress;
  if (coefficients.preset == NsPreset::cubic5) return kCubic5;
  return kJordan;
}

void check_convergence(const Iteration& iteration) {
  // Rounding leaves a normalized matrix with singular values a little above 1.
  Interval values = {0, 1 + (iteration.rounds_to_bf16 ? 5e-3 : 1e-6)};
  for (std::int64_t step = 0; step < iteration.steps; ++step) {
    values = image(iteration.at(step), values);
    if (const double far = values.high > -values.low ? values.high : values.low;
        std::abs(far) > 100)
      fail("muon: the coefficients diverge: step ", step + 1, " takes a singular value to ", far);
  }
  if (values.low < 0) {
    fail("muon: the coefficients would step uphill: with ns_steps ", iteration.steps,
         " and arithmetic ", iteration.rounds_to_bf16 ? "bf16" : "f32",
         ", they turn a singular value negative, as far as ", values.low);
  }
}

}  // namespace spanstep::internal
