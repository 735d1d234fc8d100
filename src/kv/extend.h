#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// A checked call for n new tokens, with every view in rank 3 and none of them empty.
struct ExtendCall {
  ConstView queries;  ///< [query_heads, n, head_dim]
  KeysAndValues sides;
  double scale;
  View out;  ///< [query_heads, n, value_dim]
};

/// Does what observing, appending and attending would do for each token in turn. If it throws, the
/// layer and `out` are as they were.
void extend(KvLayer& layer, const ExtendCall& call);

}  // namespace spanstep::internal::kv
