#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// A checked call, with every view in rank 3.
struct AttentionCall {
  ConstView queries;  ///< [query_heads, n, head_dim], of the last n tokens.
  double scale;
  TokenRange range;
  View out;
  View log_sum_exp;  ///< [query_heads, n, 1], or none.
};

/// Writes nothing if it throws.
void attend(const KvLayer& layer, const AttentionCall& call);

}  // namespace spanstep::internal::kv
