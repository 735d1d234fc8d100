#pragma once

#include <algorithm>
#include <cmath>

#include "engine/element_rule.h"
#include "engine/phase.h"
#include "exec/views.h"
#include "rules/adam_cm/slot_plan.h"
#include "rules/adamw/adamw.h"

namespace spanstep::internal {

inline constexpr Range kBufferCapacity = between(1, 4096);

/// Adam with a buffer of past moments, which are kept by the norms of the gradients that they came
/// with. The priorities are the last state tensor.
template <class Options>
class BufferRule : public TypedRule<Options, ElementRule> {
 protected:
  constexpr BufferRule(const char* rule_name, ElementRule::KernelOf kernel, Float64 arithmetic)
      : TypedRule<Options, ElementRule>(rule_name, kernel,
                                        RuleNeeds{.whole = RuleNeeds::Whole::parameter,
                                                  .gradient_norm = true,
                                                  .takes_doubles = arithmetic == Float64::taken}) {}
  ~BufferRule() = default;

  static Fields buffer_fields(Options& rule) {
    return adam_fields(rule).append({{"buffer_capacity", &rule.buffer_capacity, kBufferCapacity},
                                     {"decay_lambda", &rule.decay_lambda, kUnit}});
  }

  static StateSpec priorities(const Options& rule) {
    return {"buffer_priority", StateSpec::Axes::fixed, StateSpec::Storage::f32,
            rule.buffer_capacity};
  }

 private:
  double cost(const Rule& options, const Extents& /*whole*/) const final {
    return 1 + static_cast<double>(this->options_of(options).buffer_capacity) / 4;
  }

  RuleScratch scratch(const Rule& /*options*/, const Sides& /*sides*/) const final {
    return {.carry = sizeof(kernels::SlotPlan)};
  }

  /// Finds the slot for this step's moments, if they get one, and ages the priorities.
  void begin(int /*stage*/, const BoundParam& param, const StepContext& context) const final {
    const auto& rule = this->options_of(*param.rule);
    const std::span<float> kept(reinterpret_cast<float*>(param.state[param.state_count - 1].data),
                                std::min(param.step, rule.buffer_capacity));
    const auto priority =
        static_cast<float>(std::sqrt(param.squared_norm) * context.settings.grad_scale);
    auto& plan = *static_cast<kernels::SlotPlan*>(param.carry);
    plan = {param.slot_pitch, std::ssize(kept), std::min(param.step - 1, rule.buffer_capacity),
            param.step - 1};
    if (param.step > rule.buffer_capacity) {
      const auto least = std::ranges::min_element(kept);
      plan.written = priority > *least ? least - kept.begin() : -1;
    }
    if (plan.written >= 0) kept[plan.written] = priority;
    for (float& entry : kept) entry *= static_cast<float>(rule.decay_lambda);
  }
};

}  // namespace spanstep::internal
