#include "rules/adam_cm/buffer_rule.h"
#include "rules/critical_momenta/critical_momenta_kernel.h"
#include "rules/list.h"

namespace spanstep::internal {
namespace {

class CriticalMomentaDefinition final : public BufferRule<CriticalMomenta, true> {
  const char* name(const Rule& /*options*/) const override { return "critical_momenta"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<CriticalMomenta>(options);
    return buffer_fields(rule);
  }

  StateSpecs state(const Rule& options, int /*rank*/) const override {
    const StateSpec slots = {"buffer_exp_avg", StateSpec::Axes::slots, StateSpec::Storage::moment,
                             capacity(options)};
    return {kFirstMoment, kSecondMoment, slots, priorities(options)};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<CriticalMomenta>(options);
    const AdamStep adam(adamw_part(rule), step);
    scalars.set(adam.descent, adam.scalars);
  }

  kernels::BlockKernel* kernel(Isa isa) const override {
    return kernels::critical_momenta_kernel(isa);
  }
};

}  // namespace

const RuleDefinition& definition_of(const CriticalMomenta& /*options*/) {
  static constexpr CriticalMomentaDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
