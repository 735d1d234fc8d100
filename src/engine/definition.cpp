#include "engine/definition.h"

#include <cstring>

#include "exec/float_mode.h"
#include "exec/views.h"

namespace spanstep::internal {

GroupOptions group_options(const Rule& rule) {
  return std::visit(
      [](const auto& own) {
        return GroupOptions{own.maximize, own.average_decay};
      },
      rule);
}

Fields fields_of(Rule& rule) {
  const auto [maximize, decay] =
      std::visit([](auto& own) { return std::pair(&own.maximize, &own.average_decay); }, rule);
  return definition_of(rule).fields(rule).append(
      {{"maximize", maximize}, {"average_decay", decay, kBelowOne}});
}

DType arithmetic_type(const Rule& rule, DType weights) {
  return weights == DType::f64 && definition_of(rule).needs(rule).takes_doubles ? DType::f64
                                                                                : DType::f32;
}

Fields fields_of(Precision& precision) {
  static constexpr std::array kHalfWeights = {"master_copy", "stochastic"};
  // No f16 state: second moments are far below its range.
  static constexpr std::array<const char*, 5> kStateTypes = {"f32", "bf16", nullptr, nullptr, "i8"};
  return {{"state_dtype", Choice(&precision.state_dtype, kStateTypes)},
          {"half_weights", Choice(&precision.half_weights, kHalfWeights)}};
}

void check_precision(const Rule& rule, const Precision& precision) {
  check(name_of(rule), fields_of(bindable(precision)));
  if (precision.state_dtype == DType::i8 &&
      definition_of(rule).state(rule, 2)[0].narrow.codes.empty())
    fail(name_of(rule), ": state_dtype is i8, which only adamw and muon have; choose f32 or bf16");
}

bool same_kind(const Rule& a, const Rule& b) { return std::strcmp(name_of(a), name_of(b)) == 0; }

void check_rank(const Rule& rule, const ConstView& weights, std::string_view name) {
  if (weights.rank == 1 &&
      definition_of(rule).needs(rule).whole == RuleNeeds::Whole::part_of_matrix) {
    fail(Subject{"weights", name}, ": ", name_of(rule),
         " needs a matrix or a stack, not the flat shape ", shape_text(weights),
         "; put flat parameters in a group with an elementwise rule, as a recipe does");
  }
}

void check_fit(const Rule& rule, const ConstView& weights, std::string_view name) {
  check_rank(rule, weights, name);
  definition_of(rule).check_sides(rule, extent_of(weights), {"weights", name});
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

const char* name_of(const Rule& rule) { return definition_of(rule).name(rule); }

void validate(const Rule& rule) {
  const FloatMode mode(FloatMode::keep);
  check(name_of(rule), fields_of(bindable(rule)));
  definition_of(rule).check(rule);
  if (group_options(rule).average_decay && definition_of(rule).evaluation(rule)) {
    fail(name_of(rule), ": average_decay must be off, as ", name_of(rule),
         " is an average of its own");
  }
}

}  // namespace spanstep
