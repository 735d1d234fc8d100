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

}  // namespace spanstep::internal::c_api
