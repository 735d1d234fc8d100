#include <bit>
#include <cmath>

#include "engine/row_rule.h"
#include "rules/adamw/adamw.h"
#include "rules/row_blend_adamw/row_blend_adamw_kernel.h"

namespace spanstep::internal {

template <>
class Definition<RowBlendAdamW> final : public TypedRule<RowBlendAdamW, RowRule> {
 public:
  constexpr Definition() : TypedRule("row_blend_adamw", kernels::row_blend_adamw_kernel) {}

  Fields fields(RowBlendAdamW& rule) const override {
    return adam_fields(rule).append({{"row_blend", &rule.row_blend, kUnit},
                                     {"row_blend_warmup_steps", &rule.row_blend_warmup_steps}});
  }

  StateSpecs state(const RowBlendAdamW& /*rule*/, int /*rank*/) const override {
    return {kFirstMoment, kSecondMoment};
  }

  void set_scalars(const RowBlendAdamW& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto t = static_cast<double>(step.t);
    const double eps = std::max(rule.eps * std::sqrt(1 - std::pow(rule.beta2, t)), 0x1p-126);
    // A double has 29 more bits of fraction, and an exponent that is biased by 896 more.
    const std::int64_t bits = (std::bit_cast<std::int64_t>(std::min(eps * eps, 0x1p127)) >> 29) -
                              (std::int64_t{896} << 23);
    const AdamStep adam(adamw_part(rule), step);
    scalars.set(adam.descent,
                kernels::RowBlendScalars{
                    adam.scalars,
                    static_cast<float>(rule.row_blend * step.warmed(rule.row_blend_warmup_steps)),
                    static_cast<std::int32_t>(bits)});
  }
};

template const RuleDefinition& definition_for<RowBlendAdamW>();

}  // namespace spanstep::internal
