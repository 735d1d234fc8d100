#include "engine/row_rule.h"
#include "rules/list.h"
#include "rules/rmnp/rmnp_kernel.h"

namespace spanstep::internal {
namespace {

class RmnpDefinition final : public RowRule {
  const char* name(const Rule& /*options*/) const override { return "rmnp"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<Rmnp>(options);
    return {{"lr", &rule.lr},
            {"beta", &rule.beta, kBelowOne},
            {"momentum", &rule.momentum, kUnit},
            {"weight_decay", &rule.weight_decay}};
  }

  StateSpecs state(const Rule& /*options*/, int /*rank*/) const override {
    return {StateSpec{"momentum_buffer"}};
  }

  RuleNeeds needs(const Rule& /*options*/) const override {
    return {.whole = RuleNeeds::Whole::part_of_matrix, .assumed_steps = 0};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<Rmnp>(options);
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(lr, lr * rule.weight_decay),
                kernels::RmnpScalars{kernels::Average::with(rule.beta),
                                     kernels::Average::with(rule.momentum)});
  }

  kernels::RowKernel* kernel(Isa isa) const override { return kernels::rmnp_kernel(isa); }
};

}  // namespace

const RuleDefinition& definition_of(const Rmnp& /*options*/) {
  static constexpr RmnpDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
