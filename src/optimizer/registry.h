// What an `Optimizer` holds. Its calls are defined by topic: optimizer.cpp, parameters.cpp,
// files.cpp, average.cpp and describe.cpp.
#pragma once

#include "optimizer/stepper.h"

namespace spanstep::internal {

class Registry {
 public:
  Catalog catalog;
  Stepper stepper{catalog};
};

/// New options for some parameters, in two halves, of which only the first can fail.
class RuleChange {
 public:
  explicit RuleChange(Catalog& catalog) : catalog_(catalog) {}

  /// Throws unless the parameter can take the rule, and reserves the tensors that it adds.
  void prepare(Parameter& param, const Rule& rule);
  /// Once all its members are prepared: exchanges the group's rule with `rule`.
  void apply(std::size_t group, Rule& rule) noexcept;

 private:
  Catalog& catalog_;
  std::map<ParamId, ParamState> reshaped_;
};

}  // namespace spanstep::internal
