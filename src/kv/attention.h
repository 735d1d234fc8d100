#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// A checked call, with every view in rank 3.
struct AttentionCall {
  const char* name;   ///< Of the public call, for messages.
  ConstView queries;  ///< [query_heads, n, head_dim]
  double scale;
  TokenRange range;                          ///< No query sees a token outside it.
  std::span<const KvRange> own_ranges = {};  ///< None, or a further bound for each of the n.
  /// Whether the queries are of the layer's last n tokens, and so see only their windows.
  bool is_causal = true;
  View out;          ///< [query_heads, n, value_dim]
  View log_sum_exp;  ///< [query_heads, n, 1], or none.
  Retention retention;
};

/// The shortest range that holds all their tokens.
TokenRange hull_of(std::span<const KvRange> ranges);

/// out = softmax(scale * queries K') V. It writes nothing if it throws.
void attend(const KvLayer& layer, const AttentionCall& call);

}  // namespace spanstep::internal::kv
