#include "rules/custom/custom.h"

#include <algorithm>

#include "base/json.h"
#include "engine/element_rule.h"
#include "engine/state_layout.h"
#include "rules/custom/custom_kernel.h"

namespace spanstep::internal {
namespace {

const std::shared_ptr<const CustomParts>& parts_of(const CustomRule& rule) {
  return CustomParts::of(rule.kernel);
}

const char* name_of_custom(const CustomRule& rule) {
  return parts_of(rule) ? parts_of(rule)->name.c_str() : "custom";
}

void call_function(const kernels::CustomScalars& s, kernels::CustomArrays& arrays,
                   std::int64_t count) {
  const auto part = [&](float* array) { return std::span(array, count); };
  CustomBlock block = {
      s.step, s.lr, part(arrays.gradient), part(arrays.weights), {}, part(arrays.direction)};
  for (int k = 0; k < s.state_count; ++k) block.state.at(k) = part(arrays.state[k]);
  static_cast<const CustomParts*>(s.parts)->function(block);
}

void check_word(std::string_view what, std::string_view word) {
  constexpr std::string_view kAllowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  if (word.empty() || word.size() > 64 || word.find_first_not_of(kAllowed) != std::string::npos) {
    fail("custom rule: ", what, " is ", Json{std::string(word)}.shown(),
         ", but must be 1 to 64 letters, digits and underscores");
  }
}

}  // namespace

template <>
class Definition<CustomRule> final : public TypedRule<CustomRule, ElementRule> {
 public:
  constexpr Definition()
      : TypedRule("custom", kernels::custom_kernel, RuleNeeds{.takes_doubles = false}) {}

  const char* name(const Rule& options) const override {
    return name_of_custom(options_of(options));
  }

  Fields fields(CustomRule& rule) const override {
    return {{"lr", &rule.lr}, {"weight_decay", &rule.weight_decay}};
  }

  StateSpecs state(const CustomRule& rule, int /*rank*/) const override {
    StateSpecs specs;
    std::ranges::transform(parts_of(rule)->state_names, specs.begin(),
                           [](const std::string& label) { return StateSpec{label}; });
    return specs;
  }

  std::shared_ptr<const void> name_owner(const Rule& options) const override {
    return parts_of(options_of(options));
  }

  void check(const CustomRule& rule) const override {
    if (!parts_of(rule) || !parts_of(rule)->function) {
      fail(name_of_custom(rule),
           ": the rule has no function; give it a CustomKernel, or in C a spanstep_custom_rule");
    }
  }

  void set_scalars(const CustomRule& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const CustomParts& parts = *parts_of(rule);
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(lr, lr * rule.weight_decay),
                kernels::CustomScalars{call_function, &parts,
                                       static_cast<int>(parts.state_names.size()), step.t, lr});
  }
};

template const RuleDefinition& definition_for<CustomRule>();

CustomRule custom_rule_named(const std::string& name) {
  check_word("its name", std::string_view(name).substr(kCustomPrefix.size()));
  CustomRule rule;
  CustomParts::of(rule.kernel) = std::make_shared<CustomParts>(CustomParts{name});
  return rule;
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

CustomKernel::CustomKernel(std::string_view name, std::vector<std::string> state_names,
                           Function function) {
  check_word("its name", name);
  if (!function) fail("custom rule: ", name, " has no function");
  if (state_names.size() > kernels::kMaxState) {
    fail("custom rule: ", name, " has ", state_names.size(), " state tensors, but may have ",
         kernels::kMaxState);
  }
  for (const std::string& label : state_names) {
    check_word("the name of a state tensor", label);
    if (StateLayout::is_reserved(label))
      fail("custom rule: the state name ", label, " is the library's own");
    if (std::ranges::count(state_names, label) > 1)
      fail("custom rule: the state name ", label, " is given twice");
  }
  parts_ = std::make_shared<CustomParts>(
      CustomParts{text(kCustomPrefix, name), std::move(state_names), std::move(function)});
}

}  // namespace spanstep
