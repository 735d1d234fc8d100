#include "engine/element_rule.h"
#include "rules/rmsprop/rmsprop_kernel.h"

namespace spanstep::internal {

template <>
class Definition<RmsProp> final : public TypedRule<RmsProp, ElementRule> {
 public:
  constexpr Definition()
      : TypedRule("rmsprop", kernels::rmsprop_kernel,
                  RuleNeeds{.takes_doubles = true, .assumed_steps = 1}) {}

  Fields fields(RmsProp& rule) const override {
    return {{"lr", &rule.lr},
            {"alpha", &rule.alpha, kBelowOne},
            {"eps", &rule.eps},
            {"weight_decay", &rule.weight_decay},
            {"momentum", &rule.momentum, kUnit},
            {"centered", &rule.centered}};
  }

  StateSpecs state(const RmsProp& rule, int /*rank*/) const override {
    return {StateSpec{.name = "square_avg", .is_square = true},
            StateSpec{rule.centered ? "grad_avg" : ""},
            StateSpec{rule.momentum != 0 ? "momentum_buffer" : ""}};
  }

  void set_scalars(const RmsProp& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    scalars.set(kernels::Descent::by(rule.lr * step.lr_scale, 0),
                kernels::RmsPropScalars{.mean = kernels::Average::with(rule.alpha),
                                        .momentum = {rule.momentum, 1},
                                        .eps = kernels::Scalar::eps(rule.eps),
                                        .coupled_decay = rule.weight_decay,
                                        .is_centered = rule.centered,
                                        .has_momentum = rule.momentum != 0});
  }
};

template const RuleDefinition& definition_for<RmsProp>();

}  // namespace spanstep::internal
