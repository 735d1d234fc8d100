// Flash attention (Dao et al.) over the closed pages and the open page. Its loops are:
//
//   for each block of one KV head's queries, and each split of the pages:  a task, `attend_split`
//     for each run of tokens, which is a page of the split or a part of the open page:
//       for each tile of the block's queries:                              `attend_run`
//         S = Q K'
//         P = exp(S - max), masked, by online softmax, which rescales O when the max rises
//         O += P V
//   for each block: merge its splits, and divide O by the sum of P         `merge_splits`
//
// Splits give threads work when there are few queries, as in Flash-Decoding. Blocks and splits
// depend on the call alone, and are merged in order, so any number of threads gives the same bits.
#include "kv/attention.h"

#include <atomic>
#include <cmath>

namespace spanstep::internal::kv {
namespace {

using kernels::HeadScales;
using kernels::kTileQueries;
using kernels::Output;
using kernels::PackedHead;
using kernels::SoftmaxState;

/// The most queries in a block.
constexpr std::int64_t kBlockQueries = 256;
/// The pages that a split should have.
constexpr std::int64_t kSplitPages = 8;
/// Splitting stops at this many tasks, so it also bounds the number of splits.
constexpr std::int64_t kEnoughTasks = 64;

/// Consecutive rows of one KV head's queries, as `QueryRows` numbers them.
struct QueryBlock {
  std::int64_t index;  ///< Among the blocks of all heads.
  std::int64_t head;
  std::int64_t first_row;
  std::int64_t rows;
};

/// What each query of a block has gathered from the tokens of one split.
struct Accumulators {
  SoftmaxState* softmax;
  FloatMatrix outputs;  ///< O: the weighted sum of the values, not yet divided by the weights' sum.
};

/// A task's own memory.
struct Workspace {
  FloatMatrix queries;               ///< Q: the block's queries, times the scale.
  FloatMatrix scores;                ///< S and then P, for one tile and one run.
  std::array<HeadScales, 2> scales;  ///< Of the present page's keys and values.
  float* kernel_scratch;
};

/// The two products with one head of a closed page, which work on its codes.
class QuantizedRun {
 public:
  /// `next` is prefetched meanwhile.
  QuantizedRun(const PageFormat& format, const Page& page, const Page& next, std::int64_t head,
               const Workspace& workspace)
      : tokens(page.tokens), kv_(format.kv), workspace_(workspace) {
    for (const Side side : kSides) {
      heads_[side] = format.packed_head(page, head, side);
      next_heads_[side] = format.packed_head(next, head, side);
      if (next.tokens.count() == page.tokens.count()) heads_[side].next = &next_heads_[side];
      kv_.unpack_scales(heads_[side], workspace.scales[side]);
    }
  }
  QuantizedRun(const QuantizedRun&) = delete;

  /// How many of the run's tokens to multiply with, if no query sees token `end` or a later one.
  [[nodiscard]] std::int64_t tokens_to_multiply(std::int64_t /*end*/) const {
    return tokens.count();  // Codes are multiplied a whole page at a time.
  }
  void score_keys(ConstFloatMatrix queries, FloatMatrix scores) const {
    kv_.score_keys(heads_[kKeys], workspace_.scales[kKeys], queries, scores,
                   workspace_.kernel_scratch);
  }
  void add_values(FloatMatrix weights, FloatMatrix outputs) const {
    kv_.add_values(heads_[kValues], workspace_.scales[kValues], weights, outputs,
                   workspace_.kernel_scratch);
  }

  const TokenRange tokens;

 private:
  const kernels::KvKernels& kv_;
  const Workspace& workspace_;
  std::array<PackedHead, 2> heads_;
  std::array<PackedHead, 2> next_heads_;
};

/// The same with consecutive tokens of one head of the open page, which are plain numbers.
struct OpenRun {
  [[nodiscard]] std::int64_t tokens_to_multiply(std::int64_t end) const {
    return end - tokens.first;
  }
  void score_keys(ConstFloatMatrix queries, FloatMatrix scores) const {
    multiply(queries, kKeys, scores.columns, scores, Output::replace);
  }
  void add_values(FloatMatrix weights, FloatMatrix outputs) const {
    multiply(weights, kValues, weights.columns, outputs, Output::add);
  }

  /// The product of `a` and the run's first `count` keys or values.
  void multiply(ConstFloatMatrix a, Side side, std::int64_t count, FloatMatrix out,
                Output output) const {
    layer.format.kv.multiply(a, layer.open.matrix(head, side, layer.slot_of(tokens.first), count),
                             layer.options.open_dtype, out, output);
  }

  const KvLayer& layer;
  std::int64_t head;
  TokenRange tokens;
};

/// The shortest range that holds all their tokens.
TokenRange hull_of(std::span<const KvRange> ranges) {
  TokenRange hull;
  for (const auto [first, end] : ranges) {
    if (first == end) continue;
    hull = {hull.empty() ? first : std::min(hull.first, first), std::max(hull.end, end)};
  }
  return hull;
}

/// No query sees a token outside it.
TokenRange range_of(const KvRequest& call, std::int64_t tokens) {
  const auto [first, end] = call.range.value_or(KvRange{0, tokens});
  return (call.ranges ? hull_of(*call.ranges) : TokenRange{0, tokens}).within({first, end});
}

class Attention {
 public:
  Attention(const KvLayer& layer, const KvRequest& call)
      : layer_(layer),
        format_(layer.format),
        call_(call),
        range_(range_of(call, layer.tokens)),
        rows_(call.queries, format_.heads),
        blocks_per_head_(divide_up(rows_.count(), kBlockQueries)),
        blocks_(format_.heads * blocks_per_head_),
        block_rows_(divide_up(rows_.count(), blocks_per_head_)),
        run_tokens_(padded(layer.options.page_tokens)),
        pages_(layer.pages_of(range_.within({window_of_row(0).first, layer.tokens}))),
        splits_(std::max<std::int64_t>(
            1, std::min(divide_up(std::ssize(pages_), kSplitPages), kEnoughTasks / blocks_))) {}

  void run(Retention retention) {
    const Tasks tasks(layer_.threads, blocks_ * splits_,
                      [&](Arena& arena) { return take_workspace(arena); });
    // The memory holds the results, and then the tasks' workspaces.
    Arena counter;
    take_results(counter);
    const BorrowedMemory memory(layer_.scratch->tasks, counter.bytes() + tasks.bytes(), retention);
    Arena arena(memory.data());
    take_results(arena);

    // The cost only decides whether threads pay. It is generous, as an engine attends between
    // products of its own, while the threads are awake. The bound keeps it from overflowing.
    const std::int64_t tokens = std::ssize(pages_) * run_tokens_ + layer_.open_count();
    const std::int64_t cost = std::min(call_.queries.size(), kParallelCost * 2) * tokens / 2;
    tasks.run(memory.data() + counter.bytes(), cost,
              [&](std::int64_t task, const Workspace& workspace) {
                attend_split(block_at(task % blocks_), task / blocks_, workspace);
              });

    std::atomic<bool> all_finite = true;
    layer_.threads.run(blocks_, call_.out.size() * splits_ / 8, [&](std::int64_t index, int) {
      if (!merge_splits(block_at(index))) all_finite = false;
    });
    if (!all_finite) {
      fail(call_.keys.rank > 0 ? "extend" : "attend",
           ": the scores overflow float32; the queries, the keys or the scale are too large");
    }
    layer_.threads.run(blocks_, call_.out.size(),
                       [&](std::int64_t index, int) { write_out(block_at(index)); });
  }

 private:
  // The loop.

  /// Takes a block through one split of the pages. The first split also takes the open page,
  /// which holds the `sink_tokens` and the newest tokens.
  void attend_split(const QueryBlock& block, std::int64_t split, const Workspace& workspace) const {
    load_queries(block, workspace.queries);
    const Accumulators gathered = accumulators_of(block, split);
    // The maximum starts finite, so that a masked score of -infinity less it is never NaN.
    std::fill_n(gathered.softmax, block.rows,
                SoftmaxState{.max = std::numeric_limits<float>::lowest(), .sum = 0});
    std::fill_n(gathered.outputs.data, block.rows * gathered.outputs.stride, 0.0F);

    const std::int64_t pages = std::ssize(pages_);
    for (std::int64_t i = pages * split / splits_; i < pages * (split + 1) / splits_; ++i) {
      if (seen_by_any(pages_[i].tokens, block.first_row, block.rows).empty()) continue;
      const Page& next = pages_[std::min(i + 1, pages - 1)];
      attend_run(QuantizedRun(format_, pages_[i], next, block.head, workspace), block, gathered,
                 workspace);
    }
    if (split > 0) return;
    for (const TokenRange& open : layer_.open_runs()) {
      const TokenRange seen = seen_by_any(open, block.first_row, block.rows);
      for (std::int64_t first = seen.first; first < seen.end; first += run_tokens_) {
        attend_run(OpenRun{layer_, block.head, seen.within({first, first + run_tokens_})}, block,
                   gathered, workspace);
      }
    }
  }

  /// Adds one run of tokens, a `QuantizedRun` or an `OpenRun`, to what a block has gathered.
  template <class Run>
  void attend_run(const Run& run, const QueryBlock& block, const Accumulators& gathered,
                  const Workspace& workspace) const {
    const auto cap = static_cast<float>(layer_.options.soft_cap);
    for (std::int64_t tile = 0; tile < block.rows; tile += kTileQueries) {
      const std::int64_t rows = std::min(kTileQueries, block.rows - tile);
      const std::int64_t first_row = block.first_row + tile;
      const TokenRange seen = seen_by_any(run.tokens, first_row, rows);
      if (seen.empty()) continue;
      const FloatMatrix scores =
          workspace.scores.row_slice(0, rows).column_slice(0, run.tokens_to_multiply(seen.end));
      const FloatMatrix outputs = gathered.outputs.row_slice(tile, rows);

      run.score_keys(workspace.queries.row_slice(tile, rows), scores);  // S = Q K'
      const bool needs_mask = !is_seen_by_all(run.tokens, first_row, rows);
      for (std::int64_t n = 0; n < rows; ++n) {  // P = exp(S - max), in place
        const auto [begin, end] =
            needs_mask ? visible_columns(run.tokens, first_row + n) : TokenRange{0, scores.columns};
        format_.kv.online_softmax(scores[n], scores.columns, begin, end, cap,
                                  gathered.softmax[tile + n], outputs[n], outputs.columns);
      }
      run.add_values(scores, outputs);  // O += P V
    }
  }

  /// Leaves each query's output in the accumulators of split 0, and its log-sum-exp beside them.
  /// Returns false if a number has overflowed.
  [[nodiscard]] bool merge_splits(const QueryBlock& block) const {
    const FloatMatrix merged = accumulators_of(block, 0).outputs;
    bool is_finite = true;
    for (std::int64_t n = 0; n < block.rows; ++n) {
      const auto softmax_of = [&](std::int64_t split) {
        return accumulators_of(block, split).softmax[n];
      };
      float max = softmax_of(0).max;
      for (std::int64_t split = 1; split < splits_; ++split)
        max = std::max(max, softmax_of(split).max);

      // Each split's output counts by exp(its max - max) / sum.
      std::array<float, kEnoughTasks> weights;
      float sum = 0;
      for (std::int64_t split = 0; split < splits_; ++split) {
        weights[split] = std::exp(softmax_of(split).max - max);
        sum += weights[split] * softmax_of(split).sum;
      }
      const float inverse_sum = sum > 0 ? 1 / sum : 0;  // A query that saw nothing gets zeros.
      for (std::int64_t split = 0; split < splits_; ++split) weights[split] *= inverse_sum;

      // This query's outputs, with a row for each split. They are merged in place, into the first
      // row: the product sums a whole column before it stores any of it.
      const kernels::StridedRows<const void> split_outputs = {merged[n], splits_, merged.columns,
                                                              block_rows_ * merged.stride};
      format_.kv.multiply({weights.data(), 1, splits_, splits_}, split_outputs, DType::f32,
                          merged.row_slice(n, 1), Output::replace);
      log_sum_exps_of(block)[n] = max + std::log(sum);
      is_finite &= std::isfinite(sum);
    }
    return is_finite && std::isfinite(format_.memory.sum_squares(tokens_in_rows(merged, 0),
                                                                 merged.rows, merged.columns));
  }

  // The mask: a row sees what is within its window, its own range and the call's range. A run is
  // all sinks or has none, and the window does not hide sinks. So a row sees one range of a run.

  /// Both of its ends rise with the row.
  [[nodiscard]] TokenRange window_of_row(std::int64_t row) const {
    if (!call_.is_causal) return range_;
    return layer_.window_of(layer_.tokens - call_.queries.shape[1] + rows_.token_of(row));
  }

  [[nodiscard]] std::span<const KvRange> own_ranges_of(std::int64_t first_row,
                                                       std::int64_t rows) const {
    if (!call_.ranges) return {};
    return call_.ranges->first(rows_.token_of(first_row + rows - 1) + 1)
        .subspan(rows_.token_of(first_row));
  }

  /// A part of a run that holds all that these rows see of it. For one row it holds no more.
  [[nodiscard]] TokenRange seen_by_any(const TokenRange& run, std::int64_t first_row,
                                       std::int64_t rows) const {
    const bool is_sinks = run.first < layer_.options.sink_tokens;
    const TokenRange seen = run.within(range_).within(
        {is_sinks ? 0 : window_of_row(first_row).first, window_of_row(first_row + rows - 1).end});
    return !call_.ranges ? seen : seen.within(hull_of(own_ranges_of(first_row, rows)));
  }

  [[nodiscard]] bool is_seen_by_all(const TokenRange& run, std::int64_t first_row,
                                    std::int64_t rows) const {
    const auto holds_run = [&](const KvRange& r) {
      return r.first <= run.first && run.end <= r.end;
    };
    return seen_by_any(run, first_row, 1).count() == run.count() &&
           seen_by_any(run, first_row + rows - 1, 1).count() == run.count() &&
           std::ranges::all_of(own_ranges_of(first_row, rows), holds_run);
  }

  /// What one row sees of a run, counted from the run's start.
  [[nodiscard]] TokenRange visible_columns(const TokenRange& run, std::int64_t row) const {
    const TokenRange seen = seen_by_any(run, row, 1);
    return seen.empty() ? TokenRange() : TokenRange{seen.first - run.first, seen.end - run.first};
  }

  // Blocks, and the way in and out of them.

  /// The last queries see the most tokens, so their blocks come first and threads finish together.
  [[nodiscard]] QueryBlock block_at(std::int64_t index) const {
    const std::int64_t first_row = (blocks_per_head_ - 1 - index / format_.heads) * block_rows_;
    return {.index = index,
            .head = index % format_.heads,
            .first_row = first_row,
            .rows = std::min(block_rows_, rows_.count() - first_row)};
  }

  void load_queries(const QueryBlock& block, FloatMatrix queries) const {
    const std::span all(queries.data, block.rows * queries.stride);
    std::ranges::fill(all, 0.0F);
    for (std::int64_t n = 0; n < block.rows; ++n) {
      format_.memory.copy(rows_.line(call_.queries, block.head, block.first_row + n), {queries[n]},
                          1, queries.columns);
    }
    const auto scale = static_cast<float>(call_.scale);
    for (float& x : all) x *= scale;
  }

  void write_out(const QueryBlock& block) const {
    const FloatMatrix merged = accumulators_of(block, 0).outputs;
    format_.memory.saturate(merged.data, merged.rows * merged.stride, call_.out.dtype);
    for (std::int64_t n = 0; n < block.rows; ++n) {
      const std::int64_t row = block.first_row + n;
      format_.memory.copy({merged[n]}, rows_.line(call_.out, block.head, row), 1, merged.columns);
      if (call_.log_sum_exp.rank == 0) continue;
      format_.memory.copy({log_sum_exps_of(block) + n},
                          rows_.line(call_.log_sum_exp, block.head, row), 1, 1);
    }
  }

  // Memory.

  Workspace take_workspace(Arena& arena) const {
    const std::int64_t tile_rows = std::min(block_rows_, kTileQueries);
    return {.queries = take_matrix(arena, block_rows_, format_.dims[kKeys]),
            .scores = take_matrix(arena, tile_rows, run_tokens_),
            .scales = {take_head_scales(arena, format_.dims[kKeys], run_tokens_),
                       take_head_scales(arena, format_.dims[kValues], run_tokens_)},
            .kernel_scratch = take_matrix(arena, tile_rows, format_.widest()).data};
  }

  void take_results(Arena& arena) {
    const std::int64_t rows = blocks_ * splits_ * block_rows_;
    accumulators_ = {arena.take<SoftmaxState>(rows),
                     take_matrix(arena, rows, format_.dims[kValues])};
    log_sum_exps_ = arena.take<float>(blocks_ * block_rows_);
  }

  [[nodiscard]] Accumulators accumulators_of(const QueryBlock& block, std::int64_t split) const {
    const std::int64_t first = (block.index * splits_ + split) * block_rows_;
    return {accumulators_.softmax + first, accumulators_.outputs.row_slice(first, block.rows)};
  }

  [[nodiscard]] float* log_sum_exps_of(const QueryBlock& block) const {
    return log_sum_exps_ + block.index * block_rows_;
  }

  const KvLayer& layer_;
  const PageFormat& format_;
  const KvRequest& call_;
  TokenRange range_;
  QueryRows rows_;
  std::int64_t blocks_per_head_;
  std::int64_t blocks_;
  std::int64_t block_rows_;      ///< The rows of each block, but a head's last may have fewer.
  std::int64_t run_tokens_;      ///< The most tokens in a run.
  std::span<const Page> pages_;  ///< The closed pages that any query sees.
  std::int64_t splits_;
  Accumulators accumulators_ = {};  ///< [blocks, splits, block_rows]
  float* log_sum_exps_ = nullptr;   ///< [blocks, block_rows]
};

}  // namespace

void attend(const KvLayer& layer, const KvRequest& call, Retention retention) {
  Attention(layer, call).run(retention);
}

}  // namespace spanstep::internal::kv
