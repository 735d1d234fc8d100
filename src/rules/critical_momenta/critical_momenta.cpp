#include "rules/adam_cm/buffer_rule.h"
#include "rules/critical_momenta/critical_momenta_kernel.h"

namespace spanstep::internal {

template <>
class Definition<CriticalMomenta> final : public BufferRule<CriticalMomenta> {
 public:
  constexpr Definition()
      : BufferRule("critical_momenta", kernels::critical_momenta_kernel, Float64::taken) {}

  Fields fields(CriticalMomenta& rule) const override { return buffer_fields(rule); }

  StateSpecs state(const CriticalMomenta& rule, int /*rank*/) const override {
    const StateSpec slots = {"buffer_exp_avg", StateSpec::Axes::slots, StateSpec::Storage::moment,
                             rule.buffer_capacity};
    return {kFirstMoment, kSecondMoment, slots, priorities(rule)};
  }

  void set_scalars(const CriticalMomenta& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const AdamStep adam(adamw_part(rule), step);
    scalars.set(adam.descent, adam.scalars);
  }
};

template const RuleDefinition& definition_for<CriticalMomenta>();

}  // namespace spanstep::internal
