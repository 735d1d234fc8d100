// Attention on the packed pages. Queries are carried into each page's rotated space, and the mixed
// values out of it, so no token is decoded. A task takes some pages of one KV head with a streaming
// softmax, and the tasks' results are merged in order.
#include <cmath>

#include "kv/layer.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {
namespace {

using kernels::kPad;

constexpr std::int64_t kTaskPages = 8;

struct Sizes {
  std::int64_t queries;  ///< That share a KV head.
  std::int64_t dim;
  std::int64_t width;  ///< A page's tokens, padded.
  std::int64_t lanes;

  [[nodiscard]] std::int64_t padded_dim() const { return round_up(dim, kPad); }
  [[nodiscard]] std::int64_t padded_queries() const { return round_up(queries, lanes); }
};

/// A softmax so far, for each query: the top score, and the sums of weights and of weighted values.
struct Partial {
  Partial(Arena& arena, const Sizes& n)
      : tops(arena.take<float>(n.queries)),
        totals(arena.take<float>(n.queries)),
        sums(arena.take<float>(n.queries * n.padded_dim())) {}

  float* tops;
  float* totals;
  float* sums;
};

struct Room {
  Room(Arena& arena, const Sizes& n)
      : statistics(arena, n.dim, n.width),
        turned(arena.take<float>(n.dim * n.padded_queries())),
        scores(arena.take<float>(n.queries * n.width)),
        mixed(arena.take<float>(n.queries * n.padded_dim())),
        weights(arena.take<float>(n.padded_queries())) {}

  kv::Statistics statistics;
  float* turned;   ///< [dim, queries]
  float* scores;   ///< [queries, tokens]
  float* mixed;    ///< [queries, dim]
  float* weights;  ///< For each query.
};

class Stream {
 public:
  /// `queries` is [queries, padded_dim] and `columns` is [dim, padded_queries], both scaled.
  Stream(const kv::Kernels& tables, const Sizes& sizes, const Room& room, const Partial& partial,
         const float* queries, const float* columns)
      : k_(tables.pages),
        n_(sizes),
        room_(room),
        partial_(partial),
        queries_{queries, n_.padded_dim(), 1},
        columns_(columns) {
    std::fill_n(partial.tops, n_.queries, std::numeric_limits<float>::lowest());
    std::fill_n(partial.totals, n_.queries, 0.0F);
    std::fill_n(partial.sums, n_.queries * n_.padded_dim(), 0.0F);
  }

  void add_exact(const kernels::Lines& keys, const kernels::Lines& values,
                 std::int64_t count) const {
    std::fill_n(room_.scores, n_.queries * n_.width, 0.0F);
    k_.score({keys.data, keys.stride, count, n_.dim}, queries_, n_.queries, room_.scores, n_.width);
    soften(0, count);
    k_.mix({values.data, values.stride, count, n_.dim}, {room_.scores, n_.width, 1}, n_.queries,
           partial_.sums, n_.padded_dim());
  }

  void score_page(const kv::PageCodec& codec, const std::byte* page) const {
    const kv::Statistics& s = room_.statistics;
    codec.read_statistics(page, s);
    std::copy_n(columns_, n_.dim * n_.padded_queries(), room_.turned);
    k_.adjust_rows(room_.turned, n_.dim, n_.padded_queries(), s.channel_scales, nullptr);
    k_.rotate(room_.turned, n_.dim, n_.padded_queries(), false);
    std::fill_n(room_.scores, n_.queries * n_.width, 0.0F);
    k_.mix(codec.coded(page), {room_.turned, 1, n_.padded_queries()}, n_.queries, room_.scores,
           n_.width);
    k_.scale_columns(room_.scores, n_.queries, n_.width, s.token_scales);
    std::fill_n(room_.weights, n_.queries, 0.0F);
    k_.score({s.means, 0, 1, n_.dim}, queries_, n_.queries, room_.weights, 1);
    k_.adjust_rows(room_.scores, n_.queries, n_.width, nullptr, room_.weights);
  }

  /// Turns the scores of tokens [first, end) into weights, whose sums go to `room_.weights`.
  void soften(std::int64_t first, std::int64_t end) const {
    for (std::int64_t q = 0; q < n_.queries; ++q) {
      float* scores = room_.scores + q * n_.width;
      std::fill_n(scores, first, -INFINITY);
      const float before = partial_.tops[q];
      room_.weights[q] = k_.soften(scores, end, &partial_.tops[q]);
      if (partial_.tops[q] != before) {
        const float fade = std::exp(before - partial_.tops[q]);
        partial_.totals[q] *= fade;
        k_.adjust_rows(partial_.sums + q * n_.padded_dim(), 1, n_.padded_dim(), &fade, nullptr);
      }
      partial_.totals[q] += room_.weights[q];
    }
  }

  void mix_page(const kv::PageCodec& codec, const std::byte* page) const {
    const kv::Statistics& s = room_.statistics;
    const std::int64_t stride = n_.padded_dim();
    const std::int64_t across = n_.padded_queries();
    codec.read_statistics(page, s);
    k_.scale_columns(room_.scores, n_.queries, n_.width, s.token_scales);
    std::fill_n(room_.mixed, n_.queries * stride, 0.0F);
    k_.mix(codec.coded(page), {room_.scores, n_.width, 1}, n_.queries, room_.mixed, stride);
    for (std::int64_t q = 0; q < n_.queries; ++q) {
      for (std::int64_t c = 0; c < n_.dim; ++c)
        room_.turned[c * across + q] = room_.mixed[q * stride + c];
    }
    k_.rotate(room_.turned, n_.dim, across, true);
    for (std::int64_t q = 0; q < n_.queries; ++q) {
      float* sums = partial_.sums + q * stride;
      const float weight = room_.weights[q];
      for (std::int64_t c = 0; c < n_.dim; ++c)
        sums[c] += room_.turned[c * across + q] * s.channel_scales[c] + weight * s.means[c];
    }
  }

 private:
  const kernels::PageKernels& k_;
  Sizes n_;
  const Room& room_;
  const Partial& partial_;
  kernels::Factors queries_;
  const float* columns_;
};

/// Merges `from` into `into`.
void merge(const Partial& from, const Partial& into, const Sizes& n) {
  for (std::int64_t q = 0; q < n.queries; ++q) {
    const float top = std::max(into.tops[q], from.tops[q]);
    const float ours = std::exp(into.tops[q] - top);
    const float theirs = std::exp(from.tops[q] - top);
    into.tops[q] = top;
    into.totals[q] = ours * into.totals[q] + theirs * from.totals[q];
    for (std::int64_t i = q * n.padded_dim(); i < q * n.padded_dim() + n.dim; ++i)
      into.sums[i] = ours * into.sums[i] + theirs * from.sums[i];
  }
}

}  // namespace

void KvLayer::attend(const ConstView& queries, double scale, const View& out) {
  const FloatMode mode;
  const std::int64_t heads = options.kv_heads;
  const Sizes n = {queries.shape[0] / heads, options.head_dim, codecs[0].width(),
                   tables.pages.lanes};
  const std::int64_t parts =
      1 + divide_up(std::ssize(pages), kTaskPages);  // The first has the exact tokens.
  const std::int64_t row_floats = n.queries * n.padded_dim();
  const std::int64_t column_floats = n.dim * n.padded_queries();
  Arena partial_size;
  Arena room_size;
  const Partial counted_partial(partial_size, n);
  const Room counted_room(room_size, n);
  const std::int64_t query_bytes = heads * (row_floats + column_floats) * 4;
  const std::int64_t rooms_start = query_bytes + heads * parts * partial_size.bytes();
  const std::int64_t needed = rooms_start + team.workers() * room_size.bytes();
  if (needed > std::ssize(scratch.span())) scratch.reserve(needed + needed / 2, {"scratch"});
  const auto partial = [&](std::int64_t index) {
    Arena arena(scratch.span().data() + query_bytes + index * partial_size.bytes());
    return Partial(arena, n);
  };

  auto* rows = reinterpret_cast<float*>(scratch.span().data());
  float* columns = rows + heads * row_floats;
  const auto factor = static_cast<float>(scale);
  tables.memory.copy(lines_at(grid_of(queries), {}), {rows, DType::f32, n.padded_dim()},
                     queries.shape[0], n.dim);
  tables.pages.adjust_rows(rows, 1, heads * row_floats, &factor, nullptr);
  for (std::int64_t head = 0; head < heads; ++head) {
    tables.memory.copy({rows + head * row_floats, DType::f32, n.padded_dim()},
                       {columns + head * column_floats, DType::f32, 1, n.padded_queries()},
                       n.queries, n.dim);
  }

  team.run(heads * parts, heads * tokens * n.dim / 2, [&](std::int64_t task, int worker) {
    const std::int64_t head = task % heads;
    const std::int64_t part = task / heads;
    Arena arena(scratch.span().data() + rooms_start + worker * room_size.bytes());
    const Room room(arena, n);
    const Partial result = partial(task);
    const Stream stream(tables, n, room, result, rows + head * row_floats,
                        columns + head * column_floats);
    if (part == 0) {
      for (const auto& [first, count] : exact_runs()) {
        if (count > 0)
          stream.add_exact(exact_rows(2 * head, first), exact_rows(2 * head + 1, first), count);
      }
      return;
    }
    for (std::int64_t page = (part - 1) * kTaskPages;
         page < std::min(part * kTaskPages, std::ssize(pages)); ++page) {
      stream.score_page(codecs[kv::kKeys], page_of(pages[page], 2 * head));
      stream.soften(unused_in(page), options.page_tokens);
      stream.mix_page(codecs[kv::kValues], page_of(pages[page], 2 * head + 1));
    }
  });

  for (std::int64_t head = 0; head < heads; ++head) {
    const Partial all = partial(head);
    for (std::int64_t part = 1; part < parts; ++part) merge(partial(part * heads + head), all, n);
    for (std::int64_t i = 0; i < row_floats; ++i)
      rows[head * row_floats + i] = all.sums[i] / all.totals[i / n.padded_dim()];
  }
  const kernels::Lines results = {rows, DType::f32, n.padded_dim()};
  if (!std::isfinite(tables.memory.sum_squares(results, queries.shape[0], n.dim))) {
    fail("attend: the scores overflow float32; the queries, the keys or the scale are too large");
  }
  tables.memory.copy(results, lines_at(grid_of(out), {}), queries.shape[0], n.dim);
}

}  // namespace spanstep::internal
