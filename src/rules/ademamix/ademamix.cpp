#include <cmath>

#include "engine/element_rule.h"
#include "rules/adamw/adamw.h"
#include "rules/ademamix/ademamix_kernel.h"
#include "rules/list.h"

namespace spanstep::internal {
namespace {

class AdEMAMixDefinition final : public ElementRule {
  const char* name(const Rule& /*options*/) const override { return "ademamix"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<AdEMAMix>(options);
    return adam_fields(rule).append({{"beta3", &rule.beta3, kBelowOne},
                                     {"alpha", &rule.alpha},
                                     {"warmup_steps", &rule.warmup_steps}});
  }

  StateSpecs state(const Rule& /*options*/, int /*rank*/) const override {
    return {kFirstMoment, kSecondMoment, StateSpec{"exp_avg_slow"}};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<AdEMAMix>(options);
    const double k = step.warmed(rule.warmup_steps);
    // The slow momentum's half-life grows along a line.
    const double beta = std::exp(1 / ((1 - k) / std::log(rule.beta1) + k / std::log(rule.beta3)));
    // Adam's step corrects the fast momentum's bias, and the slow one is left as it is.
    const double uncorrect = 1 - std::pow(rule.beta1, static_cast<double>(step.t));
    const AdamStep adam(adamw_part(rule), step);
    scalars.set(adam.descent, kernels::AdemamixScalars{adam.scalars, kernels::Average::with(beta),
                                                       k * rule.alpha * uncorrect});
  }

  kernels::BlockKernel* kernel(Isa isa) const override { return kernels::ademamix_kernel(isa); }
};

}  // namespace

const RuleDefinition& definition_of(const AdEMAMix& /*options*/) {
  static constexpr AdEMAMixDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
