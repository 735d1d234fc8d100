#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// Does what observing, appending and attending would do for each token in turn. If it throws, the
/// layer and the outputs are as they were. The request is as for `attend`.
void extend(KvLayer& layer, const KvRequest& call);

}  // namespace spanstep::internal::kv
