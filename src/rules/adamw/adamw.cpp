#include "rules/adamw/adamw.h"

#include <cmath>

#include "engine/element_rule.h"

namespace spanstep::internal {

template <>
class Definition<AdamW> final : public TypedRule<AdamW, ElementRule> {
 public:
  constexpr Definition() : TypedRule("adamw", kernels::adamw_kernel) {}

  Fields fields(AdamW& rule) const override {
    static constexpr std::array kEpsModes = {"corrected", "raw"};
    static constexpr std::array kDecayModes = {"lr", "step_size", "coupled"};
    return adam_fields(rule).append({{"eps_mode", Choice(&rule.eps_mode, kEpsModes)},
                                     {"decay_mode", Choice(&rule.decay_mode, kDecayModes)},
                                     {"bias_correction", &rule.bias_correction},
                                     {"amsgrad", &rule.amsgrad},
                                     {"nesterov", &rule.nesterov}});
  }

  void check(const AdamW& rule) const override {
    if (rule.nesterov && rule.beta1 == 0)
      fail("adamw: nesterov is true, so beta1 must be above 0, but is 0");
  }

  StateSpecs state(const AdamW& rule, int /*rank*/) const override {
    StateSpecs specs = {kFirstMoment, kSecondMoment,
                        StateSpec{.name = rule.amsgrad ? "max_exp_avg_sq" : "", .is_square = true}};
    specs[0].narrow = {"exp_avg_codes", "exp_avg_scales"};
    specs[1].narrow = {"exp_avg_sq_codes", "exp_avg_sq_scales"};
    specs[2].narrow = {"max_exp_avg_sq_codes", "max_exp_avg_sq_scales"};
    return specs;
  }

  void set_scalars(const AdamW& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const AdamStep adam(rule, step);
    // The step size has this step's bias correction, and the moment needs the next one's.
    const double power =
        rule.bias_correction ? std::pow(rule.beta1, static_cast<double>(step.t)) : 0;
    const kernels::Average ahead = {rule.beta1 * (1 - power) / (1 - power * rule.beta1),
                                    1 - rule.beta1};
    scalars.set(adam.descent,
                kernels::AdamWScalars{adam.scalars, ahead, rule.nesterov, rule.amsgrad});
  }
};

template const RuleDefinition& definition_for<AdamW>();

AdamStep::AdamStep(const AdamW& rule, const StepNumber& step) {
  const auto correction = [&](double beta) {
    return rule.bias_correction ? 1 - std::pow(beta, static_cast<double>(step.t)) : 1.0;
  };
  const double root = std::sqrt(correction(rule.beta2));
  const double lr = rule.lr * step.lr_scale;
  const double step_size = lr * root / correction(rule.beta1);
  const bool coupled = rule.decay_mode == DecayMode::coupled;
  const double decay_rate = rule.decay_mode == DecayMode::step_size ? step_size : lr;
  descent = kernels::Descent::by(step_size, coupled ? 0 : decay_rate * rule.weight_decay);
  scalars = {
      .first = kernels::Average::with(rule.beta1),
      .second = kernels::Average::with(rule.beta2),
      .eps = kernels::Scalar::eps(rule.eps_mode == EpsMode::corrected ? rule.eps * root : rule.eps),
      .coupled_decay = coupled ? rule.weight_decay : 0};
}

}  // namespace spanstep::internal
