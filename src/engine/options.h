// The field tables of the options that are not a rule's.
#pragma once

#include "base/fields.h"
#include "spanstep/optimizer.h"
#include "spanstep/update.h"

namespace spanstep::internal {

Fields fields_of(OptimizerOptions& options);
/// Those that the ranks of a sharded optimizer must agree on.
Fields shared_fields(OptimizerOptions& options);
/// Those that a step's result depends on, and that checkpoints therefore keep.
Fields stored_fields(OptimizerOptions& options);
Fields fields_of(StepOptions& options);
Fields fields_of(LoadOptions& options);
Fields fields_of(UpdateOptions& options);
Fields fields_of(Recipe& recipe);

inline constexpr std::array<const char*, std::variant_size_v<Recipe>> kRecipeNames = {
    "HybridMuonAdamW", "RMNPGrouped", "AdaptiveRowTAdamW", "OfficialMuonWithAuxAdam", "AdamCM"};

}  // namespace spanstep::internal
