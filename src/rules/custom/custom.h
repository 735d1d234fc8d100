#pragma once

#include "spanstep/custom_rule.h"

namespace spanstep::internal {

inline constexpr std::string_view kCustomPrefix = "custom:";

struct CustomParts {
  /// Null for a default kernel.
  static std::shared_ptr<const CustomParts>& of(CustomKernel& kernel) { return kernel.parts_; }
  static const std::shared_ptr<const CustomParts>& of(const CustomKernel& kernel) {
    return kernel.parts_;
  }

  std::string name;  ///< With the prefix.
  std::vector<std::string> state_names = {};
  CustomKernel::Function function = {};
};

/// All that JSON can tell: a rule with this name and no function, which `validate` refuses.
CustomRule custom_rule_named(const std::string& name);

}  // namespace spanstep::internal
