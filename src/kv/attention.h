#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// For a request that has been checked, and has some queries and every view in rank 3. Its new
/// tokens, if it has any, are in the layer already. It writes nothing if it throws.
void attend(const KvLayer& layer, const KvRequest& call, Retention retention);

}  // namespace spanstep::internal::kv
