#include "engine/method.h"

namespace spanstep::internal {

Fields fields_of(AdamCM& rule) {
  return adam_fields(rule).append({{"buffer_capacity", &rule.buffer_capacity, kBufferCapacity},
                                   {"decay_lambda", &rule.decay_lambda, kUnit},
                                   {"arithmetic", Choice(&rule.arithmetic, kArithmeticNames)}});
}

Method method_of(const AdamCM& rule) {
  return {.element_kernel = &kernels::RuleKernels::adam_cm,
          .has_second = true,
          .memory = {rule.buffer_capacity, rule.decay_lambda, true}};
}

kernels::Coefficients coefficients_of(const AdamCM& rule, const StepContext& context) {
  AdamW adamw = adamw_part(rule);
  adamw.bias_correction = false;
  kernels::Coefficients c = coefficients_of(adamw, context);
  c.round_bf16 = rule.arithmetic == Arithmetic::bf16;
  return c;
}

}  // namespace spanstep::internal
