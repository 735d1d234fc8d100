#include "engine/rule_json.h"

#include "base/fail.h"
#include "engine/method.h"
#include "engine/options.h"

namespace spanstep::internal {
namespace {

/// The variant's alternative number `index`, with its defaults.
template <class Variant, std::size_t kIndex = 0>
Variant alternative(std::size_t index) {
  if constexpr (kIndex + 1 < std::variant_size_v<Variant>) {
    if (index != kIndex) return alternative<Variant, kIndex + 1>(index);
  }
  return Variant(std::in_place_index<kIndex>);
}

template <class Variant>
void read(const JsonOptions& json, Variant& target, Precision& precision, const Fields& more = {}) {
  const Fields fields = fields_of(target).append_all(fields_of(precision)).append_all(more);
  json.read(spanstep::name_of(target), fields);
  check(spanstep::name_of(target), fields);
}

}  // namespace

Rule parse_rule(JsonOptions options, Precision& precision, const Fields& more) {
  auto rule = alternative<Rule>(options.take_choice("rule", kRuleNames));
  read(options, rule, precision, more);
  validate(rule);
  return rule;
}

Rule amend_rule(Rule rule, const Precision& precision, const char* json) {
  JsonOptions options("group", json);
  const std::size_t kind = options.take_choice("rule", kRuleNames, rule.index());
  if (kind != rule.index())
    fail("the group is ", name_of(rule), " and cannot become ", kRuleNames[kind]);
  Precision given = precision;
  read(options, rule, given);
  if (given != precision)
    fail(name_of(rule), ": a group's state_dtype and half_weights cannot change");
  return rule;
}

Recipe parse_recipe(const char* json, Precision& precision) {
  JsonOptions options("recipe", json);
  auto recipe = alternative<Recipe>(options.take_choice("recipe", kRecipeNames));
  read(options, recipe, precision);
  return recipe;
}

Json rule_json(Rule rule, Precision precision) {
  enum class Kind {};
  auto kind = static_cast<Kind>(rule.index());
  return to_json(fields_of(rule)
                     .append_all(fields_of(precision))
                     .append({{"rule", Choice(&kind, kRuleNames)}}));
}

}  // namespace spanstep::internal
