// Closing a page quantizes its tokens, which changes what later queries see. So the new tokens go
// in stretches, each from one closing token to the next, and one causal attention serves a whole
// stretch.
#include "kv/extend.h"

#include <optional>

#include "kv/attention.h"

namespace spanstep::internal::kv {
namespace {

/// If no page closes and it throws, it has changed only `layer.tokens` and slots past the old ones.
void extend_in_stretches(KvLayer& layer, const KvRequest& call, const View& outputs,
                         const View& log_sum_exps) {
  const TokenRange given = {layer.tokens, layer.tokens + call.queries.shape[1]};
  const auto part = [&](const auto& view, std::int64_t first, std::int64_t end) {
    return view.slice(1, first - given.first, end - first);
  };
  const auto append_until = [&](std::int64_t end) {
    layer.append({part(call.keys, layer.tokens, end), part(call.values, layer.tokens, end)});
  };
  // Only the encoder reads the statistics, so queries wait until a page closes or the call ends.
  std::int64_t observed = given.first;
  const auto observe_until = [&](std::int64_t end) {
    layer.statistics.observe(layer.format, layer.threads, part(call.queries, observed, end));
    observed = end;
  };

  while (layer.tokens < given.end) {
    const std::int64_t first = layer.tokens;
    // The token that closes a page goes alone, as its query must reach the statistics before that
    // page is encoded. After it, `closing_token` is the next page's.
    if (first == layer.closing_token()) {
      observe_until(first + 1);
      append_until(first + 1);
    }
    append_until(std::min(given.end, layer.closing_token()));
    KvRequest stretch = call;
    stretch.queries = part(call.queries, first, layer.tokens);
    stretch.out = part(outputs, first, layer.tokens);
    if (call.log_sum_exp.rank > 0) stretch.log_sum_exp = part(log_sum_exps, first, layer.tokens);
    if (call.ranges)
      stretch.ranges = call.ranges->subspan(first - given.first, layer.tokens - first);
    attend(layer, stretch, retention_for(given.count()));
  }
  observe_until(given.end);
}

}  // namespace

void extend(KvLayer& layer, const KvRequest& call) {
  const std::int64_t first = layer.tokens;
  const std::int64_t heads = call.out.shape[0];
  const std::int64_t count = call.out.shape[1];
  const std::int64_t dim = call.out.shape[2];
  // The outputs wait here, since a later stretch may fail, and `out` may be one of the inputs.
  const BorrowedMemory memory(layer.scratch->outputs, heads * count * (dim + 1) * 4,
                              retention_for(count));
  const FloatMatrix outputs = {reinterpret_cast<float*>(memory.data()), heads * count, dim, dim};
  const FloatMatrix log_sum_exps = {outputs[heads * count], heads * count, 1, 1};

  // While this copy lives, the layer cannot write to its open page and statistics in place. A call
  // that closes no page is spared that cost, as its count of tokens is all there is to restore.
  std::optional<KvContents> before;
  if (layer.closing_token() < first + count) before = layer.contents();
  try {
    extend_in_stretches(layer, call, stack(outputs.data, heads, count, dim),
                        stack(log_sum_exps.data, heads, count, 1));
  } catch (...) {
    if (before) layer.contents() = std::move(*before);
    layer.tokens = first;
    throw;
  }

  layer.drop_old_pages(first);
  layer.threads.run(heads, call.out.size() / 4, [&](std::int64_t head, int /*worker*/) {
    layer.format.memory.saturate(outputs[head * count], count * dim, call.out.dtype);
    copy_tokens(layer.format, tokens_in_rows(outputs, head * count), tokens_of(call.out, head, 0),
                count, dim);
    if (call.log_sum_exp.rank == 0) return;
    copy_tokens(layer.format, tokens_in_rows(log_sum_exps, head * count),
                tokens_of(call.log_sum_exp, head, 0), count, 1);
  });
}

}  // namespace spanstep::internal::kv
