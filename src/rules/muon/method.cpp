#include "rules/muon/method.h"

#include "base/fail.h"
#include "rules/muon/polynomials.h"

namespace spanstep::internal {

bool iterates(const Muon& rule) {
  if (rule.method != MuonMethod::automatic) return rule.method == MuonMethod::newton_schulz;
  return rule.ns_steps || rule.coefficients != NsPreset::automatic ||
         rule.normalization != NsNormalization::automatic || rule.arithmetic == Arithmetic::bf16;
}

Iteration iteration_of(const Muon& rule) {
  return {.steps = rule.ns_steps.value_or(5),
          .polynomials = polynomials_of(rule.coefficients),
          .rounds_to_bf16 = rule.arithmetic == Arithmetic::bf16,
          .by_schatten4 = rule.normalization == NsNormalization::schatten4};
}

void check_method(const Muon& rule) {
  const Iteration iteration = iteration_of(rule);
  if (iterates(rule)) {
    if (rule.poles != Muon().poles)
      fail("muon: poles is only for method direct, but the other options choose newton_schulz");
    return check_convergence(iteration);
  }
  // Jordan's own values pass, so that a run which names them can change its method alone.
  const Iteration usual = iteration_of({});
  const auto refuse = [](bool is_given, const char* option) {
    if (is_given)
      fail("muon: ", option, " is only for method newton_schulz, but the method is direct");
  };
  refuse(iteration.steps != usual.steps, "ns_steps");
  refuse(!std::ranges::equal(iteration.polynomials, usual.polynomials), "coefficients");
  refuse(iteration.by_schatten4, "normalization");
  refuse(iteration.rounds_to_bf16, "arithmetic bf16");
}

}  // namespace spanstep::internal
