#include <algorithm>
#include <bit>

#include "engine/method.h"

namespace spanstep::internal {

Fields fields_of(RowBlendAdamW& rule) {
  return adam_fields(rule).append({{"row_blend", &rule.row_blend, kUnit},
                                   {"row_blend_warmup_steps", &rule.row_blend_warmup_steps}});
}

Method method_of(const RowBlendAdamW& /*rule*/) {
  return {.unit = Method::Unit::row,
          .row_kernel = &kernels::RuleKernels::row_blend,
          .has_second = true};
}

kernels::Coefficients coefficients_of(const RowBlendAdamW& rule, const StepContext& context) {
  const auto warmup = static_cast<double>(std::max<std::int64_t>(1, rule.row_blend_warmup_steps));
  const double ramp = std::min(1.0, static_cast<double>(context.step) / warmup);
  kernels::Coefficients c = coefficients_of(adamw_part(rule), context);
  c.blend = static_cast<float>(rule.row_blend * ramp);
  // A double has 29 more bits of fraction, and an exponent that is biased by 896 more.
  const double root = std::sqrt(1 - std::pow(rule.beta2, static_cast<double>(context.step)));
  const double eps = std::max(rule.eps * root, 0x1p-126);
  c.eps_squared_bits =
      static_cast<std::int32_t>((std::bit_cast<std::int64_t>(std::min(eps * eps, 0x1p127)) >> 29) -
                                (std::int64_t{896} << 23));
  return c;
}

}  // namespace spanstep::internal
