#include <algorithm>

#include "optim/method.h"

namespace spanstep {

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
  return c;
}

}  // namespace spanstep
