#include <cmath>

#include "engine/element_rule.h"
#include "rules/adamw/adamw.h"
#include "rules/ademamix/ademamix_kernel.h"

namespace spanstep::internal {

template <>
class Definition<AdEMAMix> final : public TypedRule<AdEMAMix, ElementRule> {
 public:
  constexpr Definition() : TypedRule("ademamix", kernels::ademamix_kernel) {}

  Fields fields(AdEMAMix& rule) const override {
    return adam_fields(rule).append({{"beta3", &rule.beta3, kBelowOne},
                                     {"alpha", &rule.alpha},
                                     {"warmup_steps", &rule.warmup_steps}});
  }

  StateSpecs state(const AdEMAMix& rule, int /*rank*/) const override {
    // Its authors' code keeps no fast momentum where beta1 is 0.
    const StateSpec fast = {
        .name = "exp_avg", .alias = "exp_avg_fast", .is_unused = rule.beta1 == 0};
    return {fast, kSecondMoment, StateSpec{"exp_avg_slow"}};
  }

  void set_scalars(const AdEMAMix& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double k = step.warmed(rule.warmup_steps);
    // The slow momentum's half-life grows along a line.
    const double beta = std::exp(1 / ((1 - k) / std::log(rule.beta1) + k / std::log(rule.beta3)));
    // Adam's step corrects the fast momentum's bias, and the slow one is left as it is.
    const double uncorrect = 1 - std::pow(rule.beta1, static_cast<double>(step.t));
    const AdamStep adam(adamw_part(rule), step);
    scalars.set(adam.descent, kernels::AdemamixScalars{adam.scalars, kernels::Average::with(beta),
                                                       k * rule.alpha * uncorrect});
  }
};

template const RuleDefinition& definition_for<AdEMAMix>();

}  // namespace spanstep::internal
