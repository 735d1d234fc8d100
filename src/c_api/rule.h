#pragma once

#include "spanstep/c_api.h"
#include "spanstep/update.h"

struct spanstep_rule {
  spanstep::Rule rule;
  spanstep::UpdateOptions options;
};

namespace spanstep::internal::c_api {

Shard from_c(const spanstep_shard& shard);

}  // namespace spanstep::internal::c_api
