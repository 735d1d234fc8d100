#include "engine/element_rule.h"
#include "rules/lion/lion_kernel.h"
#include "rules/list.h"

namespace spanstep::internal {
namespace {

class LionDefinition final : public ElementRule {
  const char* name(const Rule& /*options*/) const override { return "lion"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<Lion>(options);
    return {{"lr", &rule.lr},
            {"beta1", &rule.beta1, kBelowOne},
            {"beta2", &rule.beta2, kBelowOne},
            {"weight_decay", &rule.weight_decay}};
  }

  StateSpecs state(const Rule& /*options*/, int /*rank*/) const override {
    return {StateSpec{"exp_avg"}};
  }

  RuleNeeds needs(const Rule& /*options*/) const override {
    return {.takes_doubles = true, .assumed_steps = 1};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<Lion>(options);
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(lr, lr * rule.weight_decay),
                kernels::LionScalars{kernels::Average::with(rule.beta1),
                                     kernels::Average::with(rule.beta2)});
  }

  kernels::BlockKernel* kernel(Isa isa) const override { return kernels::lion_kernel(isa); }
};

}  // namespace

const RuleDefinition& definition_of(const Lion& /*options*/) {
  static constexpr LionDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
