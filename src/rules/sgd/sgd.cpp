#include "engine/element_rule.h"
#include "rules/list.h"
#include "rules/sgd/sgd_kernel.h"

namespace spanstep::internal {
namespace {

class SgdDefinition final : public ElementRule {
  const char* name(const Rule& /*options*/) const override { return "sgd"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<Sgd>(options);
    return {{"lr", &rule.lr},
            {"momentum", &rule.momentum, kUnit},
            {"dampening", &rule.dampening, kUnit},
            {"weight_decay", &rule.weight_decay},
            {"nesterov", &rule.nesterov}};
  }

  StateSpecs state(const Rule& options, int /*rank*/) const override {
    if (std::get<Sgd>(options).momentum == 0) return {};
    return {StateSpec{"momentum_buffer"}};
  }

  void check(const Rule& options) const override {
    const auto& rule = std::get<Sgd>(options);
    if (rule.nesterov && rule.momentum == 0)
      fail("sgd: nesterov is true, so momentum must be above 0, but is 0");
    if (rule.nesterov && rule.dampening != 0)
      fail("sgd: nesterov is true, so dampening must be 0, but is ", number_text(rule.dampening));
  }

  // PyTorch stores no count with its buffer, which shows that the first step is over.
  RuleNeeds needs(const Rule& /*options*/) const override {
    return {.takes_doubles = true, .assumed_steps = 1};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<Sgd>(options);
    scalars.set(kernels::Descent::by(rule.lr * step.lr_scale, 0),
                kernels::SgdScalars{
                    .coupled_decay = rule.weight_decay,
                    .has_momentum = rule.momentum != 0,
                    .momentum = step.t == 1 ? kernels::Average{0, 1}
                                            : kernels::Average{rule.momentum, 1 - rule.dampening},
                    .direction = rule.nesterov ? kernels::Average{rule.momentum, 1}
                                               : kernels::Average{1, 0}});
  }

  kernels::BlockKernel* kernel(Isa isa) const override { return kernels::sgd_kernel(isa); }
};

}  // namespace

const RuleDefinition& definition_of(const Sgd& /*options*/) {
  static constexpr SgdDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
