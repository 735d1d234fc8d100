#include "engine/method.h"

namespace spanstep::internal {

Fields fields_of(CriticalMomenta& rule) {
  return adam_fields(rule).append({{"buffer_capacity", &rule.buffer_capacity, kBufferCapacity},
                                   {"decay_lambda", &rule.decay_lambda, kUnit}});
}

Method method_of(const CriticalMomenta& rule) {
  return {.element_kernel = &kernels::RuleKernels::critical_momenta,
          .has_second = true,
          .memory = {rule.buffer_capacity, rule.decay_lambda}};
}

kernels::Coefficients coefficients_of(const CriticalMomenta& rule, const StepContext& context) {
  return coefficients_of(adamw_part(rule), context);
}

}  // namespace spanstep::internal
