#include "engine/element_rule.h"
#include "rules/list.h"
#include "rules/rmsprop/rmsprop_kernel.h"

namespace spanstep::internal {
namespace {

class RmsPropDefinition final : public ElementRule {
  const char* name(const Rule& /*options*/) const override { return "rmsprop"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<RmsProp>(options);
    return {{"lr", &rule.lr},
            {"alpha", &rule.alpha, kBelowOne},
            {"eps", &rule.eps},
            {"weight_decay", &rule.weight_decay},
            {"momentum", &rule.momentum, kUnit},
            {"centered", &rule.centered}};
  }

  StateSpecs state(const Rule& options, int /*rank*/) const override {
    const auto& rule = std::get<RmsProp>(options);
    return {StateSpec{.name = "square_avg", .is_square = true},
            StateSpec{rule.centered ? "grad_avg" : ""},
            StateSpec{rule.momentum != 0 ? "momentum_buffer" : ""}};
  }

  RuleNeeds needs(const Rule& /*options*/) const override {
    return {.takes_doubles = true, .assumed_steps = 1};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<RmsProp>(options);
    scalars.set(kernels::Descent::by(rule.lr * step.lr_scale, 0),
                kernels::RmsPropScalars{.mean = kernels::Average::with(rule.alpha),
                                        .momentum = {rule.momentum, 1},
                                        .eps = kernels::Scalar::eps(rule.eps),
                                        .coupled_decay = rule.weight_decay,
                                        .is_centered = rule.centered,
                                        .has_momentum = rule.momentum != 0});
  }

  kernels::BlockKernel* kernel(Isa isa) const override { return kernels::rmsprop_kernel(isa); }
};

}  // namespace

const RuleDefinition& definition_of(const RmsProp& /*options*/) {
  static constexpr RmsPropDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
