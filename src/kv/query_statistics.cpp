#include "kv/query_statistics.h"

#include "kv/token_lines.h"

namespace spanstep::internal::kv {
namespace {

using kernels::kPad;

// A head's products are a lower triangle, whose row i has padded(i + 1) floats. Its sums follow.
std::int64_t row_start(std::int64_t i) {
  const std::int64_t block = i / kPad;
  return kPad * (block + 1) * (kPad * block / 2 + i % kPad);
}

std::int64_t head_floats(std::int64_t dim) { return row_start(padded(dim)) + padded(dim); }

/// How many queries the sums stand for, after `added` have joined `held`.
std::int64_t count_after(std::int64_t held, std::int64_t added) {
  constexpr std::int64_t kHalf = QueryStatistics::kHorizon / 2;
  const std::int64_t total = held + added;
  return total < 2 * kHalf ? total : kHalf + total % kHalf;
}

}  // namespace

QueryStatistics::QueryStatistics(const PageFormat& format, std::int64_t count)
    : dim_(format.dims[kKeys]),
      count_(count),
      memory_(tight_buffer(bytes_for(format), {"the queries' statistics"})) {}

std::int64_t QueryStatistics::bytes_for(const PageFormat& format) {
  return format.heads * head_floats(format.dims[kKeys]) * 4;
}

float* QueryStatistics::products(std::int64_t head, std::int64_t i) const {
  return reinterpret_cast<float*>(memory_->span().data()) + head * head_floats(dim_) + row_start(i);
}

void QueryStatistics::observe(const PageFormat& format, const Threads& threads,
                              const ConstView& queries) {
  if (queries.size() == 0) return;
  if (!memory_.is_exclusive()) {
    QueryStatistics own(format, count_);
    std::ranges::copy(bytes(), own.bytes().begin());
    *this = std::move(own);
  }
  threads.run(format.heads, queries.size() * dim_ / 16,
              [&](std::int64_t head, int /*worker*/) { observe_head(format, queries, head); });
  count_ = count_after(count_, QueryRows(queries, format.heads).count());
}

void QueryStatistics::observe_head(const PageFormat& format, const ConstView& queries,
                                   std::int64_t head) const {
  const QueryRows rows(queries, format.heads);
  alignas(kCacheLine) std::array<float, kernels::kMomentQueries * kLargestDim> room;
  const FloatMatrix batch = {room.data(), kernels::kMomentQueries, dim_, padded(dim_)};
  std::fill_n(batch.data, batch.rows * batch.stride, 0.0F);
  for (std::int64_t row = 0, held = count_; row < rows.count();) {
    const std::int64_t count = std::min({batch.rows, rows.count() - row, kHorizon - held});
    for (std::int64_t i = 0; i < count; ++i, ++row)
      format.memory.copy(rows.line(queries, head, row), {batch[i]}, 1, dim_);
    format.kv.add_moments(batch.row_slice(0, count), products(head, 0), sums(head));
    if (held + count == kHorizon) {
      for (float& sum : std::span(products(head, 0), head_floats(dim_))) sum /= 2;
    }
    held = count_after(held, count);
  }
}

}  // namespace spanstep::internal::kv
