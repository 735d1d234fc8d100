#include "engine/element_rule.h"
#include "rules/rmsprop/rmsprop_kernel.h"

namespace spanstep::internal {

template <>
class Definition<RmsProp> final : public TypedRule<RmsProp, ElementRule> {
 public:
  constexpr Definition()
      : TypedRule("rmsprop", kernels::rmsprop_kernel,
                  RuleNeeds{.takes_doubles = true, .assumed_steps = 1}) {}

  Fields fields(RmsProp& rule) const override {
    return {{"lr", &rule.lr},
            {"alpha", &rule.alpha, kBelowOne},
            {"eps", &rule.eps},
            {"weight_decay", &rule.weight_decay},
            {"momentum", &rule.momentum, kUnit},
            {"centered", &rule.centered},
            {"eps_in_sqrt", &rule.eps_in_sqrt}};
  }

  StateSpecs state(const RmsProp& rule, int /*rank*/) const override {
    // The variance is the small difference of these two, which bf16 cannot hold.
    const auto storage = rule.centered ? StateSpec::Storage::precise : StateSpec::Storage::moment;
    return {StateSpec{.name = "square_avg", .storage = storage, .is_square = true},
            StateSpec{.name = rule.centered ? "grad_avg" : "", .storage = storage},
            StateSpec{rule.momentum != 0 ? "momentum_buffer" : ""}};
  }

  void set_scalars(const RmsProp& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    // A running mean gathers the roundings of about 1 / (1 - alpha) steps.
    const auto noise = [&](double epsilon) { return std::min(epsilon / (1 - rule.alpha), 0x1p-7); };
    const double inner = rule.eps_in_sqrt ? rule.eps : 0;  // Never so small that it is flushed.
    const kernels::Scalar inner_eps = {inner > 0 ? std::max(inner, 0x1p-126) : 0,
                                       inner > 0 ? std::max(inner, 0x1p-1022) : 0};
    scalars.set(kernels::Descent::by(rule.lr * step.lr_scale, 0),
                kernels::RmsPropScalars{.mean = kernels::Average::with(rule.alpha),
                                        .momentum = {rule.momentum, 1},
                                        .least_variance = {noise(0x1p-23), noise(0x1p-52)},
                                        .inner_eps = inner_eps,
                                        .eps = kernels::Scalar::eps(rule.eps - inner),
                                        .coupled_decay = rule.weight_decay,
                                        .is_centered = rule.centered,
                                        .has_momentum = rule.momentum != 0});
  }
};

template const RuleDefinition& definition_for<RmsProp>();

}  // namespace spanstep::internal
