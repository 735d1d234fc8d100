#include <cmath>

#include "engine/element_rule.h"
#include "engine/phase.h"
#include "rules/list.h"
#include "rules/schedule_free_adamw/schedule_free_adamw_kernel.h"

namespace spanstep::internal {
namespace {

class ScheduleFreeAdamWDefinition final : public ElementRule {
  const char* name(const Rule& /*options*/) const override { return "schedule_free_adamw"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<ScheduleFreeAdamW>(options);
    return {{"lr", &rule.lr},
            {"beta1", &rule.beta1, {0, 1, true, true}},
            {"beta2", &rule.beta2, kBelowOne},
            {"eps", &rule.eps},
            {"weight_decay", &rule.weight_decay},
            {"warmup_steps", &rule.warmup_steps}};
  }

  StateSpecs state(const Rule& /*options*/, int /*rank*/) const override {
    const auto number = [](std::string_view label) {
      return StateSpec{label, StateSpec::Axes::fixed, StateSpec::Storage::f64, 1, true};
    };
    return {StateSpec{.name = "exp_avg_sq", .is_square = true},
            StateSpec{.name = "z", .storage = StateSpec::Storage::precise}, number("lr_max"),
            number("weight_sum")};
  }

  std::optional<Evaluation> evaluation(const Rule& options) const override {
    return Evaluation{"z", 1 - 1 / std::get<ScheduleFreeAdamW>(options).beta1};
  }

  RuleNeeds needs(const Rule& /*options*/) const override {
    return {.takes_doubles = true, .every_element = true};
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
    const auto& rule = std::get<ScheduleFreeAdamW>(*param.rule);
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

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<ScheduleFreeAdamW>(options);
    const double root = std::sqrt(1 - std::pow(rule.beta2, static_cast<double>(step.t)));
    scalars.set({}, kernels::ScheduleFreeScalars{.second = kernels::Average::with(rule.beta2),
                                                 .eps = kernels::Scalar::eps(rule.eps * root),
                                                 .terms = {root, rule.weight_decay},
                                                 .is_first = step.t == 1});
  }

  kernels::BlockKernel* kernel(Isa isa) const override {
    return kernels::schedule_free_adamw_kernel(isa);
  }
};

}  // namespace

const RuleDefinition& definition_of(const ScheduleFreeAdamW& /*options*/) {
  static constexpr ScheduleFreeAdamWDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
