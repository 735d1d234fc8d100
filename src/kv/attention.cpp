// A task takes a block of one KV head's queries through a part of the pages, with a streaming
// softmax. The parts are then merged in order. Neither depends on the number of threads.
#include "kv/attention.h"

#include <atomic>
#include <cmath>

#include "kv/rooms.h"

namespace spanstep::internal::kv {
namespace {

using kernels::kBatchRows;
using kernels::KvMatrix;
using kernels::KvRows;
using kernels::Softmax;

constexpr std::int64_t kBlockQueries = 256;
/// The pages are divided until a part has this few, or there are this many tasks.
constexpr std::int64_t kPartPages = 8;
constexpr std::int64_t kEnoughTasks = 64;

/// A task's results: for each query a softmax, and the sum of its weighted values.
struct Partial {
  Softmax* softmaxes;
  float* sums;
};

struct AttentionRoom {
  kernels::LaneFloats floats[2];
  float* queries;
  float* scores;
  float* turned;
};

class Attention {
 public:
  Attention(const KvLayer& layer, const AttentionCall& call)
      : layer_(layer),
        format_(layer.format),
        call_(call),
        group_(call.queries.shape[0] / format_.heads),
        rows_(group_ * call.queries.shape[1]),
        blocks_(divide_up(rows_, kBlockQueries)),
        block_rows_(divide_up(rows_, blocks_)),
        width_(padded(layer.options.page_tokens)),
        strides_{padded(format_.dims[kKeys]), padded(format_.dims[kValues])},
        pages_(layer.pages_of(call.range.within({window_of(0).first, layer.tokens}))),
        parts_(std::max<std::int64_t>(1, std::min(divide_up(std::ssize(pages_), kPartPages),
                                                  kEnoughTasks / (format_.heads * blocks_)))) {}

  void run() {
    const std::int64_t blocks = format_.heads * blocks_;
    const Rooms rooms(layer_.threads, blocks * parts_, [&](Arena& arena) { return room(arena); });
    Arena counter;
    take_partials(counter);
    Buffer temporary;
    std::byte* memory =
        layer_.scratch_for(call_.queries.shape[1], counter.bytes() + rooms.bytes(), temporary);
    Arena arena(memory);
    take_partials(arena);

    const std::int64_t tokens = std::ssize(pages_) * width_ + layer_.open_count();
    rooms.run(memory + counter.bytes(),
              std::min(call_.queries.size(), kParallelCost * 8) * tokens / 8,
              [&](std::int64_t task, const AttentionRoom& own) {
                stream(block(task % blocks), task / blocks, own);
              });
    std::atomic<bool> finite = true;
    layer_.threads.run(blocks, call_.out.size() * parts_ / 8, [&](std::int64_t task, int) {
      if (!merge(block(task))) finite = false;
    });
    if (!finite)
      fail("attend: the scores overflow float32; the queries, the keys or the scale are too large");
    layer_.threads.run(blocks, call_.out.size(),
                       [&](std::int64_t task, int) { give(block(task)); });
  }

 private:
  /// Rows [first, first + count) of a head's queries, in the order of `query_line`.
  struct Block {
    std::int64_t index;
    std::int64_t head;
    std::int64_t first;
    std::int64_t count;
  };

  [[nodiscard]] Block block(std::int64_t index) const {
    // The last queries see the most, and so start first.
    const std::int64_t first = (blocks_ - 1 - index / format_.heads) * block_rows_;
    return {index, index % format_.heads, first, std::min(block_rows_, rows_ - first)};
  }

  [[nodiscard]] TokenRange window_of(std::int64_t row) const {
    return layer_.window_of(layer_.tokens - call_.queries.shape[1] + row / group_);
  }

  /// What any of rows [first, last] sees of a run of tokens, which are all sinks or none.
  [[nodiscard]] TokenRange seen(const TokenRange& run, std::int64_t first,
                                std::int64_t last) const {
    const bool sinks = run.first < layer_.options.sink_tokens;
    return run.within(call_.range)
        .within({sinks ? 0 : window_of(first).first, window_of(last).end});
  }

  AttentionRoom room(Arena& arena) const {
    const std::int64_t batch = std::min(block_rows_, kBatchRows);
    return {{take_lane_floats(arena, format_.dims[kKeys], width_),
             take_lane_floats(arena, format_.dims[kValues], width_)},
            arena.take<float>(block_rows_ * strides_[kKeys]),
            arena.take<float>(batch * width_),
            arena.take<float>(batch * padded(format_.widest()) + kernels::kPad)};
  }

  void take_partials(Arena& arena) {
    const std::int64_t count = format_.heads * blocks_ * parts_ * block_rows_;
    partials_ = {arena.take<Softmax>(count), arena.take<float>(count * strides_[kValues])};
  }

  [[nodiscard]] Partial partial(const Block& b, std::int64_t part) const {
    const std::int64_t start = (b.index * parts_ + part) * block_rows_;
    return {partials_.softmaxes + start, partials_.sums + start * strides_[kValues]};
  }

  /// Adds a run of at most `width_` tokens to a block's results, by `score(queries, scores)` and
  /// `mix(weights, sums)`.
  template <class Score, class Mix>
  void add_run(const Block& b, const Partial& result, const AttentionRoom& own,
               const TokenRange& run, Score score, Mix mix) const {
    const auto cap = static_cast<float>(layer_.options.soft_cap);
    for (std::int64_t first = 0; first < b.count; first += kBatchRows) {
      const std::int64_t count = std::min(kBatchRows, b.count - first);
      const std::int64_t row = b.first + first;
      if (seen(run, row, row + count - 1).empty()) continue;
      const bool all_see_all = seen(run, row + count - 1, row).count() == run.count();
      const KvRows scores = {own.scores, width_, count};
      const KvRows sums = {result.sums + first * strides_[kValues], strides_[kValues], count};
      score(KvRows{own.queries + first * strides_[kKeys], strides_[kKeys], count}, scores);
      for (std::int64_t n = 0; n < count; ++n) {
        TokenRange visible = all_see_all ? run : seen(run, row + n, row + n);
        if (visible.empty()) visible = {run.first, run.first};
        format_.kv.soften(scores.data + n * width_, run.count(), visible.first - run.first,
                          visible.end - run.first, cap, result.softmaxes[first + n],
                          sums.data + n * sums.stride, format_.dims[kValues]);
      }
      mix(scores, sums);
    }
  }

  void add_numbers(const Block& b, const Partial& result, const AttentionRoom& own,
                   const TokenRange& run, const KvMatrix& keys, const KvMatrix& values) const {
    add_run(
        b, result, own, run,
        [&](const KvRows& queries, const KvRows& scores) {
          format_.kv.multiply({queries.data, queries.stride, 1}, keys, scores, false);
        },
        [&](const KvRows& weights, const KvRows& sums) {
          format_.kv.multiply({weights.data, weights.stride, 1}, values, sums, true);
        });
  }

  void add_page(const Block& b, const Partial& result, const AttentionRoom& own, const Page& page,
                const Page& next) const {
    const kernels::KvKernels& k = format_.kv;
    kernels::KvLane keys = format_.lane(page, b.head, kKeys);
    kernels::KvLane values = format_.lane(page, b.head, kValues);
    const std::array upcoming = {format_.lane(next, b.head, kKeys),
                                 format_.lane(next, b.head, kValues)};
    if (next.tokens.count() == page.tokens.count()) {
      keys.next = &upcoming[kKeys];
      values.next = &upcoming[kValues];
    }
    k.unpack(keys, own.floats[kKeys]);
    k.unpack(values, own.floats[kValues]);
    add_run(
        b, result, own, page.tokens,
        [&](const KvRows& queries, const KvRows& scores) {
          k.score(keys, own.floats[kKeys], queries, own.turned, scores);
        },
        [&](const KvRows& weights, const KvRows& sums) {
          k.mix(values, own.floats[kValues], weights, own.turned, sums);
        });
  }

  void stream(const Block& b, std::int64_t part, const AttentionRoom& own) const {
    const Partial result = partial(b, part);
    std::fill_n(result.softmaxes, b.count, Softmax{std::numeric_limits<float>::lowest(), 0});
    std::fill_n(result.sums, b.count * strides_[kValues], 0.0F);
    std::fill_n(own.queries, b.count * strides_[kKeys], 0.0F);
    for (std::int64_t n = 0; n < b.count; ++n) {
      format_.memory.copy(query_line(call_.queries, group_, b.head, b.first + n),
                          {own.queries + n * strides_[kKeys]}, 1, format_.dims[kKeys]);
    }
    const auto scale = static_cast<float>(call_.scale);
    for (float& x : std::span(own.queries, b.count * strides_[kKeys])) x *= scale;

    const std::int64_t last = b.first + b.count - 1;
    const std::int64_t count = std::ssize(pages_);
    for (std::int64_t i = count * part / parts_; i < count * (part + 1) / parts_; ++i) {
      if (seen(pages_[i].tokens, b.first, last).empty()) continue;
      add_page(b, result, own, pages_[i], pages_[std::min(i + 1, count - 1)]);
    }
    if (part > 0) return;
    for (const TokenRange& open : layer_.open_runs()) {
      const TokenRange all = seen(open, b.first, last);
      for (std::int64_t first = all.first; first < all.end; first += width_) {
        const TokenRange run = all.within({first, first + width_});
        const std::int64_t slot = layer_.slot_of(first);
        add_numbers(b, result, own, run, layer_.open.matrix(b.head, kKeys, slot, run.count()),
                    layer_.open.matrix(b.head, kValues, slot, run.count()));
      }
    }
  }

  /// Leaves the outputs in the first part's sums, and the log-sum-exps in its tops. Gives whether
  /// nothing overflowed.
  [[nodiscard]] bool merge(const Block& b) const {
    const std::int64_t dim = format_.dims[kValues];
    const Partial all = partial(b, 0);
    bool finite = true;
    for (std::int64_t n = 0; n < b.count; ++n) {
      float top = all.softmaxes[n].top;
      for (std::int64_t part = 1; part < parts_; ++part)
        top = std::max(top, partial(b, part).softmaxes[n].top);
      float total = 0;
      for (std::int64_t part = 0; part < parts_; ++part) {
        Softmax& softmax = partial(b, part).softmaxes[n];
        softmax.top = std::exp(softmax.top - top);
        total += softmax.top * softmax.total;
      }
      finite &= std::isfinite(total);
      // The tops are now the parts' weights, and the product may overwrite its first row.
      float* out = all.sums + n * strides_[kValues];
      for (std::int64_t part = 0; part < parts_; ++part)
        partial(b, part).softmaxes[n].top *= total > 0 ? 1 / total : 0;
      format_.kv.multiply({&all.softmaxes[n].top, 0, 2 * block_rows_},
                          {out, block_rows_ * strides_[kValues], parts_, dim}, {out, 0, 1}, false);
      all.softmaxes[n].top = top + std::log(total);
    }
    return finite && std::isfinite(format_.memory.sum_squares(
                         {all.sums, DType::f32, strides_[kValues]}, b.count, dim));
  }

  void give(const Block& b) const {
    const Partial all = partial(b, 0);
    format_.pages.saturate(all.sums, b.count * strides_[kValues], call_.out.dtype);
    for (std::int64_t n = 0; n < b.count; ++n) {
      format_.memory.copy({all.sums + n * strides_[kValues]},
                          query_line(call_.out, group_, b.head, b.first + n), 1,
                          format_.dims[kValues]);
      if (call_.log_sum_exp.rank == 0) continue;
      *static_cast<float*>(query_line(call_.log_sum_exp, group_, b.head, b.first + n).data) =
          all.softmaxes[n].top;
    }
  }

  const KvLayer& layer_;
  const PageFormat& format_;
  const AttentionCall& call_;
  std::int64_t group_;  ///< The query heads that share a KV head.
  std::int64_t rows_;   ///< Each KV head's queries.
  std::int64_t blocks_;
  std::int64_t block_rows_;
  std::int64_t width_;
  std::array<std::int64_t, 2> strides_;
  std::span<const Page> pages_;
  std::int64_t parts_;
  Partial partials_ = {};
};

}  // namespace

void attend(const KvLayer& layer, const AttentionCall& call) { Attention(layer, call).run(); }

}  // namespace spanstep::internal::kv
