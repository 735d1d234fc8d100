#include "engine/element_rule.h"
#include "rules/adagrad/adagrad_kernel.h"
#include "rules/list.h"

namespace spanstep::internal {
namespace {

class AdagradDefinition final : public ElementRule {
  const char* name(const Rule& /*options*/) const override { return "adagrad"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<Adagrad>(options);
    return {{"lr", &rule.lr},
            {"lr_decay", &rule.lr_decay},
            {"weight_decay", &rule.weight_decay},
            {"initial_accumulator_value", &rule.initial_accumulator_value},
            {"eps", &rule.eps}};
  }

  StateSpecs state(const Rule& /*options*/, int /*rank*/) const override {
    return {StateSpec{.name = "sum", .is_square = true}};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<Adagrad>(options);
    const double slowing = 1 + static_cast<double>(step.t - 1) * rule.lr_decay;
    scalars.set(kernels::Descent::by(rule.lr * step.lr_scale / slowing, 0),
                kernels::AdagradScalars{rule.initial_accumulator_value,
                                        kernels::Scalar::eps(rule.eps), rule.weight_decay});
  }

  kernels::BlockKernel* kernel(Isa isa) const override { return kernels::adagrad_kernel(isa); }
};

}  // namespace

const RuleDefinition& definition_of(const Adagrad& /*options*/) {
  static constexpr AdagradDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
