#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// A checked call, with every view in rank 3.
struct AttentionCall {
  const char* name;   ///< Of the public call, for messages.
  ConstView queries;  ///< [query_heads, n, head_dim], of the layer's last n tokens.
  double scale;
  TokenRange range;  ///< No query sees a token outside it.
  View out;          ///< [query_heads, n, value_dim]
  View log_sum_exp;  ///< [query_heads, n, 1], or none.
  Retention retention;
};

/// out = softmax(scale * queries K') V. It writes nothing if it throws.
void attend(const KvLayer& layer, const AttentionCall& call);

}  // namespace spanstep::internal::kv
