// How the engine sees a rule. A rule's file gives three functions: its fields, its method, and its
// scalars for one step.
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <string_view>

#include "base/fields.h"
#include "rules/rule_kernels.h"
#include "spanstep/state.h"

namespace spanstep::internal {

inline constexpr std::string_view kFirstMoment = "exp_avg";
inline constexpr std::string_view kSecondMoment = "exp_avg_sq";
inline constexpr std::string_view kMomentum = "momentum_buffer";
inline constexpr std::string_view kFirstSlots = "buffer_exp_avg";
inline constexpr std::string_view kSecondSlots = "buffer_exp_avg_sq";
inline constexpr std::string_view kPriorities = "buffer_priority";
inline constexpr std::string_view kRowMoments = "row_second_moment";
inline constexpr std::string_view kMaster = "master_weights";

inline constexpr std::array<const char*, 2> kArithmeticNames = {"f32", "bf16"};
inline constexpr Range kIterationSteps = between(0, 1000);
inline constexpr Range kBufferCapacity = between(1, 4096);

/// How a matrix is cut into pieces, and how each is orthogonalized.
struct Iteration {
  std::int64_t head_splits = 1;
  std::int64_t tile_size = 0;  ///< 0 for no tiles.
  std::int64_t steps = 0;
  std::span<const NsStep> polynomials = {};  ///< The last one repeats.
  bool round_bf16 = false;
  double norm_added = 0;  ///< X is divided by max(|X| + norm_added, norm_floor).
  double norm_floor = 0;
  double (*scale)(double rows, double columns) = nullptr;
  std::optional<double> row_norm_beta = {};
};

/// A buffer of past moments, kept by the norms of the gradients that they came with.
struct Memory {
  std::int64_t capacity = 0;
  double decay = 1;
  bool both_in_bf16 = false;  ///< Else it holds first moments alone, in their own type.
};

struct Method {
  /// What a rule needs whole.
  enum class Unit { element, row, piece };

  Unit unit = Unit::element;
  kernels::ElementKernel* kernels::RuleKernels::*element_kernel = nullptr;
  kernels::RowKernel* kernels::RuleKernels::*row_kernel = nullptr;
  std::string_view first = kFirstMoment;
  bool has_second = false;
  Iteration iteration = {};
  Memory memory = {};
};

struct StepContext {
  std::int64_t step = 1;
  double lr_scale = 1;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define SPANSTEP_DECLARE_RULE(Type)   \
  Fields fields_of(Type& rule);       \
  Method method_of(const Type& rule); \
  kernels::Coefficients coefficients_of(const Type& rule, const StepContext& context)

SPANSTEP_DECLARE_RULE(AdamW);
SPANSTEP_DECLARE_RULE(Muon);
SPANSTEP_DECLARE_RULE(TiledMuon);
SPANSTEP_DECLARE_RULE(Rmnp);
SPANSTEP_DECLARE_RULE(RowBlendAdamW);
SPANSTEP_DECLARE_RULE(AdamCM);
SPANSTEP_DECLARE_RULE(CriticalMomenta);
SPANSTEP_DECLARE_RULE(Rule);
// NOLINTEND(bugprone-macro-parentheses)

#undef SPANSTEP_DECLARE_RULE

inline constexpr std::array<const char*, std::variant_size_v<Rule>> kRuleNames = {
    "adamw", "muon", "tiled_muon", "rmnp", "row_blend_adamw", "adam_cm", "critical_momenta"};

/// Throws if a custom list of coefficients would blow the update up.
void check_convergence(const Muon& rule);

Fields fields_of(Precision& precision);

/// Throws for flat weights under a rule that needs rows.
void check_matrix_rule(const Rule& rule, const ConstView& weights, std::string_view name);

/// Throws unless the rule can take a whole parameter of this shape.
void check_fit(const Rule& rule, const ConstView& weights, std::string_view name);

inline kernels::Average average_with(double beta) {
  return {static_cast<float>(beta), static_cast<float>(1 - beta)};
}

/// For w <- (1 - decay) w - step_size u.
inline kernels::Coefficients descent(double step_size, double decay) {
  return {.step = static_cast<float>(-step_size),
          .weight_keep = static_cast<float>(1 - decay),
          .weight_loss = static_cast<float>(-decay)};
}

/// The options that every variant of Adam starts with.
template <class Adam>
Fields adam_fields(Adam& rule) {
  return {{"lr", &rule.lr},
          {"beta1", &rule.beta1, kBelowOne},
          {"beta2", &rule.beta2, kBelowOne},
          {"eps", &rule.eps},
          {"weight_decay", &rule.weight_decay}};
}

template <class Adam>
AdamW adamw_part(const Adam& rule) {
  return {rule.lr, rule.beta1, rule.beta2, rule.eps, rule.weight_decay};
}

}  // namespace spanstep::internal
