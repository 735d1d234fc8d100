#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// A checked call for n new tokens, with every view in rank 3 and none of them empty.
struct ExtendCall {
  ConstView queries;  ///< [query_heads, n, head_dim]
  KeysAndValues sides;
  double scale;
  std::span<const KvRange> ranges;  ///< None, or for each token a bound on what it sees.
  View out;                         ///< [query_heads, n, value_dim]
  View log_sum_exp;                 ///< [query_heads, n, 1], or none.
};

/// Does what observing, appending and attending would do for each token in turn. If it throws, the
/// layer and `out` are as they were.
void extend(KvLayer& layer, const ExtendCall& call);

}  // namespace spanstep::internal::kv
