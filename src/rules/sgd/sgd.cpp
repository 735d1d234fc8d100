#include "engine/element_rule.h"
#include "rules/sgd/sgd_kernel.h"

namespace spanstep::internal {

template <>
class Definition<Sgd> final : public TypedRule<Sgd, ElementRule> {
 public:
  // PyTorch stores no count with its buffer, which shows that the first step is over.
  constexpr Definition()
      : TypedRule("sgd", kernels::sgd_kernel,
                  RuleNeeds{.takes_doubles = true, .assumed_steps = 1}) {}

  Fields fields(Sgd& rule) const override {
    return {{"lr", &rule.lr},
            {"momentum", &rule.momentum, kUnit},
            {"dampening", &rule.dampening, kUnit},
            {"weight_decay", &rule.weight_decay},
            {"nesterov", &rule.nesterov}};
  }

  StateSpecs state(const Sgd& rule, int /*rank*/) const override {
    if (rule.momentum == 0) return {};
    return {StateSpec{"momentum_buffer"}};
  }

  void check(const Sgd& rule) const override {
    if (rule.nesterov && rule.momentum == 0)
      fail("sgd: nesterov is true, so momentum must be above 0, but is 0");
    if (rule.nesterov && rule.dampening != 0)
      fail("sgd: nesterov is true, so dampening must be 0, but is ", number_text(rule.dampening));
  }

  void set_scalars(const Sgd& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    scalars.set(kernels::Descent::by(rule.lr * step.lr_scale, 0),
                kernels::SgdScalars{
                    .coupled_decay = rule.weight_decay,
                    .has_momentum = rule.momentum != 0,
                    .momentum = step.t == 1 ? kernels::Average{0, 1}
                                            : kernels::Average{rule.momentum, 1 - rule.dampening},
                    .direction = rule.nesterov ? kernels::Average{rule.momentum, 1}
                                               : kernels::Average{1, 0}});
  }
};

template const RuleDefinition& definition_for<Sgd>();

}  // namespace spanstep::internal
