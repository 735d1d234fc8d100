#include <algorithm>

#include "optim/method.h"

namespace spanstep {

Fields fields_of(Muon& rule) {
  return {{"lr", &rule.lr},
          {"momentum", &rule.momentum, kBelowOne},
          {"weight_decay", &rule.weight_decay},
          {"ns_steps", &rule.ns_steps, kIterationSteps},
          {"head_splits", &rule.head_splits, at_least(1)},
          {"arithmetic", Choice(&rule.arithmetic, kArithmeticNames)}};
}

Method method_of(const Muon& rule) {
  static constexpr std::array<Quintic, 1> kJordan = {{{3.4445, -4.7750, 2.0315}}};
  return {.unit = Method::Unit::piece,
          .first = kMomentum,
          .iteration = {.head_splits = rule.head_splits,
                        .steps = rule.ns_steps,
                        .polynomials = kJordan,
                        .round_bf16 = rule.arithmetic == Arithmetic::bf16,
                        .norm_added = 1e-7,
                        .scale = [](double rows, double columns) {
                          return std::sqrt(std::max(1.0, rows / columns));
                        }}};
}

kernels::Coefficients coefficients_of(const Muon& rule, const StepContext& context) {
  const double lr = rule.lr * context.lr_scale;
  kernels::Coefficients c = descent(lr, lr * rule.weight_decay);
  c.first = average_with(rule.momentum);
  c.second = c.first;
  c.round_bf16 = rule.arithmetic == Arithmetic::bf16;
  return c;
}

}  // namespace spanstep
