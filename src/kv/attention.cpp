// Flash attention (Dao et al.) over the closed pages and the open page. Its loops are:
//
//   for each block of one KV head's queries:      the runs of the open page,  `attend_open_page`
//   for each block, and each split of the pages:  the pages of that split,    `attend_split`
//     for each run of tokens, and each tile of the block's queries:           `attend_run`
//       S = Q K'
//       P = exp(S - max), masked, by online softmax, which rescales O when the max rises
//       O += P V
//   for each block: merge its splits, and divide O by the sum of P         `merge_splits`
//
// Splits give threads work when there are few queries, as in Flash-Decoding. Blocks and splits
// depend on the call alone, and are merged in order, so any number of threads gives the same bits.
//
// The open page goes first, as its weight says which pages are faint to a query: see
// `KvOptions::faint_share`. That depends neither on the splits nor on the other queries.
#include "kv/attention.h"

#include <atomic>
#include <cmath>
#include <functional>

namespace spanstep::internal::kv {
namespace {

using kernels::HeadScales;
using kernels::kTileQueries;
using kernels::Output;
using kernels::PackedHead;
using kernels::QueryTile;
using kernels::SoftmaxState;

/// The most queries in a block.
constexpr std::int64_t kBlockQueries = 256;
/// The pages that a split should have.
constexpr std::int64_t kSplitPages = 8;
/// Splitting stops at this many tasks, so it also bounds the number of splits.
constexpr std::int64_t kEnoughTasks = 64;
/// The errors of many faint tokens average out. So fewer than this get only their part of the
/// share.
constexpr std::int64_t kLeastFaintTokens = 4096;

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

  void clear_outputs() const { std::fill_n(outputs.data, outputs.rows * outputs.stride, 0.0F); }
};

/// A task's own memory.
struct Workspace {
  FloatMatrix queries;               ///< Q: the block's queries, times the scale.
  FloatMatrix scores;                ///< S and then P, for one tile and one run.
  std::array<HeadScales, 2> scales;  ///< Of the present page's keys and values.
  float* kernel_scratch;
  TokenRange* seen;  ///< For a `Mask`.
};

/// Which tokens the rows of a block see, among the sinks or among the other tokens.
struct Mask {
  TokenRange* of_row;
  TokenRange of_block = {};                                          ///< Their hull.
  std::array<TokenRange, kBlockQueries / kTileQueries> of_any = {};  ///< For each tile.
  std::array<TokenRange, kBlockQueries / kTileQueries> of_all = {};
};

/// The two products with one head of a closed page, which work on its codes.
class QuantizedRun {
 public:
  /// `next` is prefetched meanwhile.
  QuantizedRun(const PageFormat& format, const Page& page, const Page& next, std::int64_t head,
               const Workspace& workspace)
      : tokens(page.tokens),
        kv_(format.kv),
        workspace_(workspace),
        heads_{format.packed_head(page, head, kKeys), format.packed_head(page, head, kValues)} {
    const auto words_of = [](const Page& own) {
      return reinterpret_cast<const std::uint32_t*>(own.memory->span().data());
    };
    for (const Side side : kSides) {
      if (next.tokens.count() == page.tokens.count())
        heads_[side].next = words_of(next) + (heads_[side].words.data - words_of(page));
      kv_.unpack_scales(heads_[side], workspace.scales[side]);
    }
  }

  /// How many of the run's tokens to multiply with, if no query sees token `end` or a later one.
  [[nodiscard]] std::int64_t tokens_to_multiply(std::int64_t /*end*/) const {
    return tokens.count();  // Codes are multiplied a whole page at a time.
  }
  void score_keys(const QueryTile& tile) const {
    kv_.score_keys(heads_[kKeys], workspace_.scales[kKeys], tile);
  }
  void add_values(const QueryTile& tile) const {
    kv_.add_values(heads_[kValues], workspace_.scales[kValues], tile);
  }

  const TokenRange tokens;

 private:
  const kernels::KvKernels& kv_;
  const Workspace& workspace_;
  std::array<PackedHead, 2> heads_;
};

/// The same with consecutive tokens of one head of the open page, which are plain numbers.
struct OpenRun {
  [[nodiscard]] std::int64_t tokens_to_multiply(std::int64_t end) const {
    return end - tokens.first;
  }
  void score_keys(const QueryTile& tile) const {
    multiply(tile.queries, kKeys, tile.scores.columns, tile.scores, Output::replace);
  }
  void add_values(const QueryTile& tile) const {
    multiply(tile.scores, kValues, tile.scores.columns, tile.outputs, Output::add);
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

/// The shortest range that holds the tokens of both.
TokenRange hull_of(const TokenRange& a, const TokenRange& b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.first, b.first), std::max(a.end, b.end)};
}

/// No query sees a token outside it.
TokenRange range_of(const KvRequest& call, std::int64_t tokens) {
  const auto [first, end] = call.range.value_or(KvRange{0, tokens});
  if (!call.ranges) return {first, end};
  TokenRange hull;
  for (const KvRange& own : *call.ranges) hull = hull_of(hull, {own.first, own.end});
  return hull.within({first, end});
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
    const auto run_tasks = [&](std::int64_t count, std::int64_t tokens, auto body) {
      const std::int64_t cost = std::min(call_.queries.size(), kParallelCost * 2) * tokens / 2;
      tasks.run(count, memory.data() + counter.bytes(), cost,
                [&](std::int64_t task, const Workspace& workspace) {
                  const QueryBlock block = block_at(task % blocks_);
                  load_queries(block, workspace.queries);
                  body(block, task / blocks_, workspace);
                });
    };
    const std::int64_t closed_tokens = std::ssize(pages_) * run_tokens_;
    run_tasks(blocks_, splits_ == 1 ? layer_.open_count() + closed_tokens : layer_.open_count() / 2,
              [&](const QueryBlock& block, std::int64_t, const Workspace& workspace) {
                attend_open_page(block, workspace);
                if (splits_ == 1) attend_split(block, 0, workspace);
              });
    if (splits_ > 1)
      run_tasks(blocks_ * splits_, closed_tokens, std::bind_front(&Attention::attend_split, this));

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

  /// Takes a block through the sinks and the newest tokens, in the accumulators of split 0. Then it
  /// gives each split its start.
  void attend_open_page(const QueryBlock& block, const Workspace& workspace) const {
    const Accumulators gathered = accumulators_of(block, 0);
    // The maximum starts finite, so that a masked score of -infinity less it is never NaN.
    std::fill_n(gathered.softmax, block.rows,
                SoftmaxState{std::numeric_limits<float>::lowest(), 0, 0});
    gathered.clear_outputs();
    for (const TokenRange& open : layer_.open_runs()) {
      const Mask mask = mask_of(block, open.first < layer_.options.sink_tokens, workspace);
      const TokenRange seen = open.within(mask.of_block);
      for (std::int64_t first = seen.first; first < seen.end; first += run_tokens_) {
        attend_run(OpenRun{layer_, block.head, seen.within({first, first + run_tokens_})}, mask,
                   gathered, workspace);
      }
    }
    // Were all the closed tokens that a query sees faint, they would weigh at most this share of
    // the sum.
    const auto share = static_cast<float>(layer_.faint_share());
    for (std::int64_t n = 0; n < block.rows; ++n) {
      SoftmaxState& start = gathered.softmax[n];
      const TokenRange closed =
          workspace.seen[n].within({layer_.options.sink_tokens, layer_.closed_end});
      const std::int64_t tokens = std::max(closed.count(), kLeastFaintTokens);
      start.faint_weight = share * start.sum / static_cast<float>(tokens);
      for (std::int64_t split = 1; split < splits_; ++split)
        accumulators_of(block, split).softmax[n] = {start.max, 0, start.faint_weight};
    }
  }

  void attend_split(const QueryBlock& block, std::int64_t split, const Workspace& workspace) const {
    const Accumulators gathered = accumulators_of(block, split);
    if (split > 0) gathered.clear_outputs();
    const Mask mask = mask_of(block, false, workspace);
    const std::int64_t pages = std::ssize(pages_);
    for (std::int64_t i = pages * split / splits_; i < pages * (split + 1) / splits_; ++i) {
      if (pages_[i].tokens.within(mask.of_block).empty()) continue;
      __builtin_prefetch(&*pages_[std::min(i + 2, pages - 1)].memory);
      const Page& next = pages_[std::min(i + 1, pages - 1)];
      attend_run(QuantizedRun(format_, pages_[i], next, block.head, workspace), mask, gathered,
                 workspace);
    }
  }

  /// Adds one run of tokens, a `QuantizedRun` or an `OpenRun`, to what a block has gathered.
  template <class Run>
  void attend_run(const Run& run, const Mask& mask, const Accumulators& gathered,
                  const Workspace& workspace) const {
    std::array<kernels::Columns, kTileQueries> columns;
    std::array<float, kTileQueries> excess;
    for (std::int64_t first = 0; first < gathered.outputs.rows; first += kTileQueries) {
      const std::int64_t rows = std::min(kTileQueries, gathered.outputs.rows - first);
      const TokenRange seen = run.tokens.within(mask.of_any[first / kTileQueries]);
      if (seen.empty()) continue;
      const std::int64_t count = run.tokens_to_multiply(seen.end);
      const bool needs_mask = run.tokens.within(mask.of_all[first / kTileQueries]).count() < count;
      for (std::int64_t n = 0; needs_mask && n < rows; ++n) {
        const TokenRange own = run.tokens.within(mask.of_row[first + n]);
        columns[n] = {own.first - run.tokens.first, own.end - run.tokens.first};
        if (own.empty()) columns[n] = {};
      }
      const QueryTile tile = {.queries = workspace.queries.row_slice(first, rows),
                              .scores = workspace.scores.row_slice(0, rows).column_slice(0, count),
                              .seen = needs_mask ? columns.data() : nullptr,
                              .softmax = gathered.softmax + first,
                              .outputs = gathered.outputs.row_slice(first, rows),
                              .excess = excess.data(),
                              .scratch = workspace.kernel_scratch};
      run.score_keys(tile);
      format_.kv.online_softmax(tile, static_cast<float>(layer_.options.soft_cap));
      run.add_values(tile);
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

  [[nodiscard]] TokenRange window_of_row(std::int64_t row) const {
    if (!call_.is_causal) return range_;
    return layer_.window_of(layer_.tokens - call_.queries.shape[1] + rows_.token_of(row));
  }

  [[nodiscard]] Mask mask_of(const QueryBlock& block, bool of_sinks,
                             const Workspace& workspace) const {
    Mask mask = {workspace.seen};
    for (std::int64_t n = 0; n < block.rows; ++n) {
      const TokenRange window = window_of_row(block.first_row + n);
      TokenRange& seen = mask.of_row[n];
      seen = range_.within({of_sinks ? 0 : window.first, window.end});
      if (call_.ranges) {
        const auto [first, end] = (*call_.ranges)[rows_.token_of(block.first_row + n)];
        seen = seen.within({first, end});
      }
      const std::int64_t tile = n / kTileQueries;
      mask.of_block = hull_of(mask.of_block, seen);
      mask.of_any[tile] = hull_of(mask.of_any[tile], seen);
      mask.of_all[tile] = n % kTileQueries == 0 ? seen : seen.within(mask.of_all[tile]);
    }
    return mask;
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
            .kernel_scratch = take_matrix(arena, tile_rows, format_.widest()).data,
            .seen = arena.take<TokenRange>(block_rows_)};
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
