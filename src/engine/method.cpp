#include "engine/method.h"

#include "exec/views.h"

namespace spanstep::internal {

Fields fields_of(Rule& rule) {
  return std::visit([](auto& options) { return fields_of(options); }, rule);
}

Method method_of(const Rule& rule) {
  return std::visit([](const auto& options) { return method_of(options); }, rule);
}

kernels::Coefficients coefficients_of(const Rule& rule, const StepContext& context) {
  return std::visit([&](const auto& options) { return coefficients_of(options, context); }, rule);
}

Fields fields_of(Precision& precision) {
  static constexpr std::array kHalfWeights = {"master_copy", "stochastic"};
  // No f16 state: second moments are far below its range.
  return {{"state_dtype", Choice(&precision.state_dtype, std::span(kDTypeNames).first(2))},
          {"half_weights", Choice(&precision.half_weights, kHalfWeights)}};
}

void check_matrix_rule(const Rule& rule, const ConstView& weights, std::string_view name) {
  if (weights.rank == 1 && method_of(rule).unit != Method::Unit::element) {
    fail(Subject{"weights", name}, ": ", name_of(rule),
         " needs a matrix or a stack, not the flat shape ", shape_text(weights),
         "; put flat parameters in an adamw group, as a recipe does");
  }
}

void check_fit(const Rule& rule, const ConstView& weights, std::string_view name) {
  check_matrix_rule(rule, weights, name);
  const Subject subject = {"weights", name};
  const Method method = method_of(rule);
  if (method.unit == Method::Unit::element) return;
  const std::int64_t rows = weights.shape[weights.rank - 2];
  if (rows % method.iteration.head_splits != 0) {
    fail(subject, ": head_splits is ", method.iteration.head_splits, ", but must divide the ", rows,
         " rows");
  }
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

const char* name_of(const Rule& rule) { return kRuleNames[rule.index()]; }

void validate(const Rule& rule) {
  check(name_of(rule), fields_of(bindable(rule)));
  if (const auto* muon = std::get_if<Muon>(&rule)) check_convergence(*muon);
}

}  // namespace spanstep
