#include "rules/adam_cm/adam_cm_kernel.h"
#include "rules/adam_cm/buffer_rule.h"
#include "rules/arithmetic.h"
#include "rules/list.h"

namespace spanstep::internal {
namespace {

class AdamCMDefinition final : public BufferRule<AdamCM, false> {
  const char* name(const Rule& /*options*/) const override { return "adam_cm"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<AdamCM>(options);
    return buffer_fields(rule).append(
        {{"arithmetic", Choice(&rule.arithmetic, kFloatArithmeticNames)}});
  }

  StateSpecs state(const Rule& options, int /*rank*/) const override {
    const auto slots = [&](std::string_view label, bool is_square) {
      return StateSpec{label, StateSpec::Axes::slots, StateSpec::Storage::bf16, capacity(options),
                       is_square};
    };
    return {kFirstMoment, kSecondMoment, slots("buffer_exp_avg", false),
            slots("buffer_exp_avg_sq", true), priorities(options)};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<AdamCM>(options);
    AdamW uncorrected = adamw_part(rule);
    uncorrected.bias_correction = false;
    const AdamStep adam(uncorrected, step);
    scalars.set(adam.descent,
                kernels::AdamCmScalars{adam.scalars, rule.arithmetic == Arithmetic::bf16});
  }

  kernels::BlockKernel* kernel(Isa isa) const override { return kernels::adam_cm_kernel(isa); }
};

}  // namespace

const RuleDefinition& definition_of(const AdamCM& /*options*/) {
  static constexpr AdamCMDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
