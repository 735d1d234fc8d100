#include "engine/row_rule.h"
#include "rules/rmnp/rmnp_kernel.h"

namespace spanstep::internal {

template <>
class Definition<Rmnp> final : public TypedRule<Rmnp, RowRule> {
 public:
  constexpr Definition()
      : TypedRule("rmnp", kernels::rmnp_kernel,
                  RuleNeeds{.whole = RuleNeeds::Whole::part_of_matrix, .assumed_steps = 0}) {}

  Fields fields(Rmnp& rule) const override {
    return {{"lr", &rule.lr},
            {"beta", &rule.beta, kBelowOne},
            {"momentum", &rule.momentum, kUnit},
            {"weight_decay", &rule.weight_decay}};
  }

  StateSpecs state(const Rmnp& /*rule*/, int /*rank*/) const override {
    return {StateSpec{"momentum_buffer"}};
  }

  void set_scalars(const Rmnp& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(lr, lr * rule.weight_decay),
                kernels::RmnpScalars{kernels::Average::with(rule.beta),
                                     kernels::Average::with(rule.momentum)});
  }
};

template const RuleDefinition& definition_for<Rmnp>();

}  // namespace spanstep::internal
