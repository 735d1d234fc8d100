#include "engine/method.h"

namespace spanstep::internal {

Fields fields_of(Rmnp& rule) {
  return {{"lr", &rule.lr},
          {"beta", &rule.beta, kBelowOne},
          {"momentum", &rule.momentum, kUnit},
          {"weight_decay", &rule.weight_decay}};
}

Method method_of(const Rmnp& /*rule*/) {
  return {.unit = Method::Unit::row, .row_kernel = &kernels::RuleKernels::rmnp, .first = kMomentum};
}

kernels::Coefficients coefficients_of(const Rmnp& rule, const StepContext& context) {
  const double lr = rule.lr * context.lr_scale;
  kernels::Coefficients c = descent(lr, lr * rule.weight_decay);
  c.first = average_with(rule.beta);
  c.second = average_with(rule.momentum);
  return c;
}

}  // namespace spanstep::internal
