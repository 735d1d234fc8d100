#include "rules/adam_cm/adam_cm_kernel.h"
#include "rules/adam_cm/buffer_rule.h"
#include "rules/arithmetic.h"

namespace spanstep::internal {

template <>
class Definition<AdamCM> final : public BufferRule<AdamCM> {
 public:
  constexpr Definition() : BufferRule("adam_cm", kernels::adam_cm_kernel, Float64::refused) {}

  Fields fields(AdamCM& rule) const override {
    return buffer_fields(rule).append(
        {{"arithmetic", Choice(&rule.arithmetic, kFloatArithmeticNames)}});
  }

  StateSpecs state(const AdamCM& rule, int /*rank*/) const override {
    const auto slots = [&](std::string_view label, bool is_square) {
      return StateSpec{label, StateSpec::Axes::slots, StateSpec::Storage::bf16,
                       rule.buffer_capacity, is_square};
    };
    return {kFirstMoment, kSecondMoment, slots("buffer_exp_avg", false),
            slots("buffer_exp_avg_sq", true), priorities(rule)};
  }

  void set_scalars(const AdamCM& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    AdamW uncorrected = adamw_part(rule);
    uncorrected.bias_correction = false;
    const AdamStep adam(uncorrected, step);
    scalars.set(adam.descent,
                kernels::AdamCmScalars{adam.scalars, rule.arithmetic == Arithmetic::bf16});
  }
};

template const RuleDefinition& definition_for<AdamCM>();

}  // namespace spanstep::internal
