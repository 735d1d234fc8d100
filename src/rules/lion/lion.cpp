#include "engine/element_rule.h"
#include "rules/lion/lion_kernel.h"

namespace spanstep::internal {

template <>
class Definition<Lion> final : public TypedRule<Lion, ElementRule> {
 public:
  constexpr Definition()
      : TypedRule("lion", kernels::lion_kernel,
                  RuleNeeds{.takes_doubles = true, .assumed_steps = 1}) {}

  Fields fields(Lion& rule) const override {
    return {{"lr", &rule.lr},
            {"beta1", &rule.beta1, kBelowOne},
            {"beta2", &rule.beta2, kBelowOne},
            {"weight_decay", &rule.weight_decay}};
  }

  StateSpecs state(const Lion& /*rule*/, int /*rank*/) const override {
    return {StateSpec{"exp_avg"}};
  }

  void set_scalars(const Lion& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(lr, lr * rule.weight_decay),
                kernels::LionScalars{kernels::Average::with(rule.beta1),
                                     kernels::Average::with(rule.beta2)});
  }
};

template const RuleDefinition& definition_for<Lion>();

}  // namespace spanstep::internal
