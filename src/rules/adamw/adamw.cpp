#include <algorithm>

#include "engine/method.h"

namespace spanstep::internal {

Fields fields_of(AdamW& rule) {
  static constexpr std::array kEpsModes = {"corrected", "raw"};
  static constexpr std::array kDecayModes = {"lr", "step_size", "coupled"};
  return adam_fields(rule).append({{"eps_mode", Choice(&rule.eps_mode, kEpsModes)},
                                   {"decay_mode", Choice(&rule.decay_mode, kDecayModes)},
                                   {"bias_correction", &rule.bias_correction}});
}

Method method_of(const AdamW& /*rule*/) {
  return {.element_kernel = &kernels::RuleKernels::adamw, .has_second = true};
}

kernels::Coefficients coefficients_of(const AdamW& rule, const StepContext& context) {
  const auto correction = [&](double beta) {
    return rule.bias_correction ? 1 - std::pow(beta, static_cast<double>(context.step)) : 1.0;
  };
  const double root = std::sqrt(correction(rule.beta2));
  const double lr = rule.lr * context.lr_scale;
  const double step_size = lr * root / correction(rule.beta1);
  const bool coupled = rule.decay_mode == DecayMode::coupled;
  const double decay_rate = rule.decay_mode == DecayMode::step_size ? step_size : lr;

  kernels::Coefficients c = descent(step_size, coupled ? 0 : decay_rate * rule.weight_decay);
  c.first = average_with(rule.beta1);
  c.second = average_with(rule.beta2);
  // A second moment below 2^-126 is flushed to zero, and eps must then stand in for its root.
  const double eps = rule.eps_mode == EpsMode::corrected ? rule.eps * root : rule.eps;
  c.eps = static_cast<float>(eps > 0 ? std::max(eps, 0x1p-63) : 0);
  c.coupled_decay = static_cast<float>(coupled ? rule.weight_decay : 0);
  return c;
}

}  // namespace spanstep::internal
