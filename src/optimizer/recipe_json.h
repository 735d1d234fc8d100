#pragma once

#include "base/json_options.h"
#include "spanstep/recipes.h"
#include "spanstep/state.h"

namespace spanstep::internal {

Fields fields_of(Recipe& recipe);

/// {"recipe": "AdamCM", ...}, with the fields of its groups' `Precision`.
Recipe parse_recipe(const char* json, Precision& precision);

}  // namespace spanstep::internal
