// Every rule is an alternative of `Rule`, and defined in its own folder.

#include "base/json.h"
#include "base/variants.h"
#include "engine/definition.h"
#include "rules/custom/custom.h"

namespace spanstep::internal {

const RuleDefinition& definition_of(const Rule& rule) {
  return *std::visit([]<class Options>(const Options&) { return &definition_for<Options>(); },
                     rule);
}

Rule rule_named(const Json* name, std::string_view owner) {
  const std::string* given = name == nullptr ? nullptr : name->as<std::string>();
  if (given != nullptr && given->starts_with(kCustomPrefix)) return custom_rule_named(*given);
  std::array<const char*, std::variant_size_v<Rule>> names = {};
  for (std::size_t index = 0; index < names.size(); ++index) {
    auto rule = alternative<Rule>(index);
    if (std::holds_alternative<CustomRule>(rule)) continue;
    names[index] = name_of(rule);
    if (given != nullptr && *given == names[index]) return rule;
  }
  fail_choice(owner, "rule", name == nullptr ? "missing" : name->shown(), names);
}

}  // namespace spanstep::internal
