#include "kv/query_statistics.h"

namespace spanstep::internal::kv {
namespace {

using kernels::kPad;

// The products are a lower triangle, whose row i has padded(i + 1) floats. The sums follow it.
std::int64_t row_start(std::int64_t i) {
  const std::int64_t block = i / kPad;
  return kPad * (block + 1) * (kPad * block / 2 + i % kPad);
}

std::int64_t head_floats(std::int64_t dim) { return row_start(padded(dim)) + padded(dim); }

}  // namespace

QueryStatistics::QueryStatistics(const PageFormat& format)
    : memory(bytes_for(format), {"the queries' statistics"}), dim_(format.dims[kKeys]) {}

std::int64_t QueryStatistics::bytes_for(const PageFormat& format) {
  return format.heads * head_floats(format.dims[kKeys]) * 4;
}

float* QueryStatistics::row(std::int64_t head, std::int64_t i) const {
  return reinterpret_cast<float*>(memory.span().data()) + head * head_floats(dim_) + row_start(i);
}

std::int64_t QueryStatistics::held_after(std::int64_t held, std::int64_t count) {
  const std::int64_t total = held + count;
  return total < kHorizon ? total : kHorizon / 2 + total % (kHorizon / 2);
}

std::int64_t QueryStatistics::add(const PageFormat& format, std::int64_t head,
                                  const kernels::KvRows& queries, std::int64_t held) const {
  format.kv.add_moments(queries, dim_, row(head, 0), row(head, padded(dim_)));
  if (held + queries.count == kHorizon) {
    for (float& sum : std::span(row(head, 0), head_floats(dim_))) sum /= 2;
  }
  return held_after(held, queries.count);
}

}  // namespace spanstep::internal::kv
