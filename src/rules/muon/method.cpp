#include "rules/muon/method.h"

#include "base/fail.h"
#include "rules/muon/polynomials.h"

namespace spanstep::internal {

void check_method(const Muon& rule) {
  const Muon defaults;
  if (rule.method == MuonMethod::newton_schulz) {
    if (rule.poles != defaults.poles)
      fail("muon: poles is only for method direct, but the method is newton_schulz");
    return check_convergence(rule);
  }
  const auto refuse = [](bool is_given, const char* option) {
    if (is_given)
      fail("muon: ", option, " is only for method newton_schulz, but the method is direct");
  };
  refuse(rule.ns_steps != defaults.ns_steps, "ns_steps");
  refuse(rule.coefficients != defaults.coefficients, "coefficients");
  refuse(rule.normalization != defaults.normalization, "normalization");
  refuse(rule.arithmetic == Arithmetic::bf16, "arithmetic bf16");
}

}  // namespace spanstep::internal
