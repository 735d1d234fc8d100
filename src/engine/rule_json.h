// Rules and recipes as JSON objects. Each also holds the fields of its group's `Precision`.
#pragma once

#include "base/json_options.h"
#include "spanstep/recipes.h"
#include "spanstep/state.h"

namespace spanstep::internal {

/// {"rule": "muon", ...}, which may hold `more` fields too.
Rule parse_rule(JsonOptions options, Precision& precision, const Fields& more = {});

/// `rule`, with the options that `json` gives. The kind of rule and the precision must stay.
Rule amend_rule(Rule rule, const Precision& precision, const char* json);

/// {"recipe": "AdamCM", ...}
Recipe parse_recipe(const char* json, Precision& precision);

Json rule_json(Rule rule, Precision precision);

}  // namespace spanstep::internal
