#include "engine/element_rule.h"
#include "rules/adagrad/adagrad_kernel.h"

namespace spanstep::internal {

template <>
class Definition<Adagrad> final : public TypedRule<Adagrad, ElementRule> {
 public:
  constexpr Definition() : TypedRule("adagrad", kernels::adagrad_kernel) {}

  Fields fields(Adagrad& rule) const override {
    return {{"lr", &rule.lr},
            {"lr_decay", &rule.lr_decay},
            {"weight_decay", &rule.weight_decay},
            {"initial_accumulator_value", &rule.initial_accumulator_value},
            {"eps", &rule.eps}};
  }

  StateSpecs state(const Adagrad& /*rule*/, int /*rank*/) const override {
    return {StateSpec{.name = "sum", .is_square = true}};
  }

  void set_scalars(const Adagrad& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double slowing = 1 + static_cast<double>(step.t - 1) * rule.lr_decay;
    scalars.set(kernels::Descent::by(rule.lr * step.lr_scale / slowing, 0),
                kernels::AdagradScalars{rule.initial_accumulator_value,
                                        kernels::Scalar::eps(rule.eps), rule.weight_decay});
  }
};

template const RuleDefinition& definition_for<Adagrad>();

}  // namespace spanstep::internal
