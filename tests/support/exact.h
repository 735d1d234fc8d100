// The rules' formulas in double precision, as plainly as they can be written.
#pragma once

#include <any>

#include "support/trial.h"

namespace test {

/// The weights after one step for each gradient. `arithmetic` is ignored.
Values exact_training(const spanstep::Rule& rule, const Shape& shape, const Values& start,
                      const std::vector<Values>& gradients);

Values exact_training(const Trial& trial);

/// For float64 weights.
Doubles exact_doubles(const Trial& trial);

/// One parameter and its average, for a test that changes the options as it goes.
class ExactParam {
 public:
  ExactParam(const Shape& shape, const Values& start);

  void step(const spanstep::Rule& rule, const Values& gradient);
  /// Forgets what these options do without.
  void keep_only_state_of(const spanstep::Rule& rule);

  [[nodiscard]] Values weights() const;
  [[nodiscard]] Values average(const spanstep::Rule& rule) const;

 private:
  std::any model_;
};

bool is_direct_muon(const spanstep::Muon& rule);

/// The error allowed against `exact_training`, as `relative_error` measures it.
double tolerance_of(const spanstep::Rule& rule);

/// Whether the rule rounds to bf16 on purpose, which the formulas here do not.
bool imitates_bf16(const spanstep::Rule& rule);

}  // namespace test
