#pragma once

#include <functional>

#include "base/fields.h"
#include "spanstep/c_api.h"
#include "spanstep/update.h"

struct spanstep_rule {
  spanstep::Rule rule;
  spanstep::UpdateOptions options;
};

namespace spanstep::internal::c_api {

using RuleParser = std::function<Rule(Precision& precision, const Fields& more)>;
spanstep_status create_rule(spanstep_rule** out, const RuleParser& parse);

Shard from_c(const spanstep_shard& shard);
spanstep_state to_c(const State& state);

/// `needed`, with the host's views in place of its own.
State with_views(State needed, const spanstep_state* host);

}  // namespace spanstep::internal::c_api
