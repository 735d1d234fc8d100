#include "spanstep/recipes.h"

#include "base/variants.h"
#include "optimizer/recipe_json.h"
#include "rules/adam_cm/buffer_rule.h"
#include "rules/arithmetic.h"
#include "rules/muon/matrix_rule.h"
#include "rules/muon/method.h"

namespace spanstep::internal {
namespace {

constexpr std::array<const char*, std::variant_size_v<Recipe>> kRecipeNames = {
    "HybridMuonAdamW", "RMNPGrouped", "AdaptiveRowTAdamW", "OfficialMuonWithAuxAdam", "AdamCM"};

struct RecipeFields {
  Fields operator()(recipes::HybridMuonAdamW& r) const {
    return {{"lr", &r.lr},
            {"betas", &r.betas, kBelowOne},
            {"eps", &r.eps},
            {"weight_decay", &r.weight_decay},
            {"tile_size", &r.tile_size, at_least(1)},
            {"ns_steps", &r.ns_steps, kIterationSteps}};
  }
  Fields operator()(recipes::RMNPGrouped& r) const {
    return {{"lr_rmnp", &r.lr_rmnp},
            {"lr_adam", &r.lr_adam},
            {"momentum", &r.momentum, kUnit},
            {"beta", &r.beta, kBelowOne},
            {"weight_decay", &r.weight_decay},
            {"adam_weight_decay", &r.adam_weight_decay},
            {"adamw_decay", &r.adamw_decay},
            {"betas", &r.betas, kBelowOne},
            {"eps", &r.eps}};
  }
  Fields operator()(recipes::AdaptiveRowTAdamW& r) const {
    return {{"lr", &r.lr},
            {"betas", &r.betas, kBelowOne},
            {"eps", &r.eps},
            {"weight_decay", &r.weight_decay},
            {"row_blend", &r.row_blend, kUnit},
            {"row_blend_warmup_steps", &r.row_blend_warmup_steps}};
  }
  Fields operator()(recipes::OfficialMuonWithAuxAdam& r) const {
    return {{"lr_muon", &r.lr_muon},
            {"lr_adam", &r.lr_adam},
            {"momentum", &r.momentum, kBelowOne},
            {"weight_decay", &r.weight_decay},
            {"betas", &r.betas, kBelowOne},
            {"eps", &r.eps},
            {"ns_steps", &r.ns_steps, kIterationSteps},
            {"arithmetic", Choice(&r.arithmetic, kArithmeticNames)},
            {"normalization", Choice(&r.normalization, kNormalizationNames)},
            {"method", Choice(&r.method, kMethodNames)},
            {"poles", &r.poles, kPoleCounts}};
  }
  Fields operator()(recipes::AdamCM& r) const {
    return {{"lr", &r.lr},
            {"betas", &r.betas, kBelowOne},
            {"epsilon", &r.epsilon},
            {"weight_decay", &r.weight_decay},
            {"buffer_capacity", &r.buffer_capacity, kBufferCapacity},
            {"decay_lambda", &r.decay_lambda, kUnit},
            {"arithmetic", Choice(&r.arithmetic, kFloatArithmeticNames)}};
  }
};

struct RulesOfRecipe {
  RecipeRules operator()(const recipes::HybridMuonAdamW& r) const {
    return {TiledMuon{r.lr, r.betas[0], r.eps, r.weight_decay, r.tile_size, r.ns_steps},
            AdamW{r.lr, r.betas[0], r.betas[1], r.eps, r.weight_decay, EpsMode::raw}};
  }
  RecipeRules operator()(const recipes::RMNPGrouped& r) const {
    return {Rmnp{r.lr_rmnp, r.beta, r.momentum, r.weight_decay},
            AdamW{r.lr_adam, r.betas[0], r.betas[1], r.eps,
                  r.adam_weight_decay.value_or(r.weight_decay), EpsMode::raw,
                  r.adamw_decay ? DecayMode::lr : DecayMode::step_size}};
  }
  RecipeRules operator()(const recipes::AdaptiveRowTAdamW& r) const {
    const RowBlendAdamW rule = {
        r.lr, r.betas[0], r.betas[1], r.eps, r.weight_decay, r.row_blend, r.row_blend_warmup_steps};
    return {rule, adamw_part(rule)};
  }
  RecipeRules operator()(const recipes::OfficialMuonWithAuxAdam& r) const {
    const Muon rule = {.lr = r.lr_muon,
                       .momentum = r.momentum,
                       .weight_decay = r.weight_decay,
                       .ns_steps = r.ns_steps,
                       .arithmetic = r.arithmetic,
                       .normalization = r.normalization,
                       .method = r.method,
                       .poles = r.poles};
    check_method(rule);
    return {rule, AdamW{r.lr_adam, r.betas[0], r.betas[1], r.eps, r.weight_decay}};
  }
  RecipeRules operator()(const recipes::AdamCM& r) const {
    const AdamCM rule = {r.lr,           r.betas[0],        r.betas[1],     r.epsilon,
                         r.weight_decay, r.buffer_capacity, r.decay_lambda, r.arithmetic};
    return {rule, rule};
  }
};

}  // namespace

Fields fields_of(Recipe& recipe) { return std::visit(RecipeFields{}, recipe); }

Recipe parse_recipe(const char* json, Precision& precision) {
  JsonOptions options("recipe", json);
  auto recipe = alternative<Recipe>(options.take_choice("recipe", kRecipeNames));
  options.read(spanstep::name_of(recipe), fields_of(recipe).append_all(fields_of(precision)));
  return recipe;
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

const char* name_of(const Recipe& recipe) { return kRecipeNames[recipe.index()]; }

RecipeRules rules_of(const Recipe& recipe) {
  check(name_of(recipe), fields_of(bindable(recipe)));
  return std::visit(RulesOfRecipe{}, recipe);
}

}  // namespace spanstep
