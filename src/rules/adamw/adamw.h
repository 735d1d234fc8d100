// What the variants of Adam take from it.
#pragma once

#include "engine/definition.h"
#include "rules/adamw/adamw_kernel.h"

namespace spanstep::internal {

inline constexpr StateSpec kFirstMoment = {"exp_avg"};
inline constexpr StateSpec kSecondMoment = {
    .name = "exp_avg_sq", .is_square = true, .square_of = "exp_avg"};

template <class Adam>
Fields adam_fields(Adam& rule) {
  return {{"lr", &rule.lr},
          {"beta1", &rule.beta1, kBelowOne},
          {"beta2", &rule.beta2, kBelowOne},
          {"eps", &rule.eps},
          {"weight_decay", &rule.weight_decay}};
}

template <class Adam>
AdamW adamw_part(const Adam& rule) {
  return {rule.lr, rule.beta1, rule.beta2, rule.eps, rule.weight_decay};
}

struct AdamStep {
  AdamStep(const AdamW& rule, const StepNumber& step);

  kernels::Descent descent;  ///< With both bias corrections.
  kernels::AdamScalars scalars;
};

}  // namespace spanstep::internal
