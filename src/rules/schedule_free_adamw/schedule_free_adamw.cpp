#include <cmath>

#include "engine/element_rule.h"
#include "engine/phase.h"
#include "rules/schedule_free_adamw/schedule_free_adamw_kernel.h"

namespace spanstep::internal {

template <>
class Definition<ScheduleFreeAdamW> final : public TypedRule<ScheduleFreeAdamW, ElementRule> {
 public:
  constexpr Definition()
      : TypedRule("schedule_free_adamw", kernels::schedule_free_adamw_kernel,
                  RuleNeeds{.takes_doubles = true, .every_element = true}) {}

  Fields fields(ScheduleFreeAdamW& rule) const override {
    return {{"lr", &rule.lr},
            {"beta1", &rule.beta1, {0, 1, true, true}},
            {"beta2", &rule.beta2, kBelowOne},
            {"eps", &rule.eps},
            {"weight_decay", &rule.weight_decay},
            {"warmup_steps", &rule.warmup_steps}};
  }

  StateSpecs state(const ScheduleFreeAdamW& /*rule*/, int /*rank*/) const override {
    const auto number = [](std::string_view label) {
      return StateSpec{label, StateSpec::Axes::fixed, StateSpec::Storage::f64, 1, true};
    };
    return {StateSpec{.name = "exp_avg_sq", .is_square = true},
            StateSpec{.name = "z",
                      .storage = StateSpec::Storage::precise,
                      .start = StateSpec::Start::weights,
                      .witness = "weight_sum"},
            number("lr_max"), number("weight_sum")};
  }

  std::optional<Evaluation> evaluation(const Rule& options) const override {
    return Evaluation{"z", 1 - 1 / options_of(options).beta1};
  }

  RuleScratch scratch(const Rule& /*options*/, const Sides& /*sides*/) const override {
    return {.carry = sizeof(kernels::ScheduleFreeRates)};
  }

  // All tasks depend on the two numbers, which only one caller may advance.
  Tasks divide(const BoundParam& param) const override {
    Tasks tasks = ElementRule::divide(param);
    tasks.linked = tasks.boxes.count();
    return tasks;
  }

  void begin(int /*stage*/, const BoundParam& param, const StepContext& context) const override {
    const auto& rule = options_of(*param.rule);
    double& top = *reinterpret_cast<double*>(param.state[2].data);
    double& sum = *reinterpret_cast<double*>(param.state[3].data);
    const double lr =
        rule.lr * context.settings.lr_scale * StepNumber{param.step}.warmed(rule.warmup_steps);
    top = std::max(top, lr);
    sum += top * top;
    const double c = sum > 0 ? top * top / sum : 0;
    *static_cast<kernels::ScheduleFreeRates*>(param.carry) = {c, -lr * (1 - rule.beta1 * (1 - c)),
                                                              -lr};
  }

  void set_scalars(const ScheduleFreeAdamW& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double root = std::sqrt(1 - std::pow(rule.beta2, static_cast<double>(step.t)));
    scalars.set({}, kernels::ScheduleFreeScalars{.second = kernels::Average::with(rule.beta2),
                                                 .eps = kernels::Scalar::eps(rule.eps * root),
                                                 .terms = {root, rule.weight_decay}});
  }
};

template const RuleDefinition& definition_for<ScheduleFreeAdamW>();

}  // namespace spanstep::internal
