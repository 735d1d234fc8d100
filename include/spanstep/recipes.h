// The five PyTorch optimizers that the rules come from, with their constructors' arguments and
// defaults. Each is a rule for hidden matrices and a partner for everything else.
#pragma once

#include <array>
#include <optional>
#include <variant>

#include "spanstep/rules.h"

namespace spanstep {
namespace recipes {

using Betas = std::array<double, 2>;

/// `TiledMuon`, whose momentum is the first beta, and `AdamW`.
struct HybridMuonAdamW {
  double lr = 1e-3;
  Betas betas = {0.9, 0.95};
  double eps = 1e-8;
  double weight_decay = 0;
  std::int64_t tile_size = 32;
  std::int64_t ns_steps = 5;
};

/// `Rmnp` and `AdamW`.
struct RMNPGrouped {
  double lr_rmnp = 0.005;
  double lr_adam = 0.001;
  double momentum = 0.95;
  double beta = 0.95;
  double weight_decay = 0;
  std::optional<double> adam_weight_decay = {};  ///< The partner's, if not `weight_decay`.
  bool adamw_decay = false;  ///< The partner decays by `lr_adam`, not by its step size.
  Betas betas = {0.9, 0.95};
  double eps = 1e-10;
};

/// `RowBlendAdamW` and `AdamW`.
struct AdaptiveRowTAdamW {
  double lr = 1e-3;
  Betas betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double row_blend = 0.1;
  std::int64_t row_blend_warmup_steps = 600;
};

/// `Muon` and `AdamW`.
struct OfficialMuonWithAuxAdam {
  double lr_muon = 0.01;
  double lr_adam = 0.001;
  double momentum = 0.95;
  double weight_decay = 0.1;
  Betas betas = {0.9, 0.95};
  double eps = 1e-10;
  std::int64_t ns_steps = 5;
  Arithmetic arithmetic = Arithmetic::f32;
  NsNormalization normalization = NsNormalization::frobenius;
  MuonMethod method = MuonMethod::newton_schulz;
  std::int64_t poles = 2;
};

/// The rule `spanstep::AdamCM` for everything.
struct AdamCM {
  double lr = 1e-6;
  Betas betas = {0.9, 0.999};
  double epsilon = 1e-8;
  double weight_decay = 0;
  std::int64_t buffer_capacity = 10;
  double decay_lambda = 0.8;
  Arithmetic arithmetic = Arithmetic::f32;
};

}  // namespace recipes

using Recipe =
    std::variant<recipes::HybridMuonAdamW, recipes::RMNPGrouped, recipes::AdaptiveRowTAdamW,
                 recipes::OfficialMuonWithAuxAdam, recipes::AdamCM>;

struct RecipeRules {
  Rule matrix;
  Rule partner;
};

/// Validates the recipe and gives its two rules.
SPANSTEP_API RecipeRules rules_of(const Recipe& recipe);

/// The name of the struct, which JSON options use too.
SPANSTEP_API const char* name_of(const Recipe& recipe);

}  // namespace spanstep
