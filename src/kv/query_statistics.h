// What `observe` gathers for each KV head: the sums of its queries q, and of q q'.
#pragma once

#include "kv/page.h"

namespace spanstep::internal::kv {

class QueryStatistics {
 public:
  /// When the sums hold this many queries they are halved, so that old ones fade and new ones are
  /// never lost in the rounding.
  static constexpr std::int64_t kHorizon = 4096;
  /// Sums of products of queries stay finite below this.
  static constexpr double kLargestQuery = 1e15;
  /// The sums grow as the square of `head_dim`, and their use as its cube.
  static constexpr std::int64_t kLargestDim = 1024;

  /// Of no queries, and with no memory.
  QueryStatistics() = default;
  /// The same, but ready for `add`.
  explicit QueryStatistics(const PageFormat& format);

  /// The sums of `format`'s heads take this many.
  static std::int64_t bytes_for(const PageFormat& format);

  /// Adds rows to one head's sums, which hold `held` queries. They must not pass the horizon.
  /// Gives the number that they then hold.
  std::int64_t add(const PageFormat& format, std::int64_t head, const kernels::KvRows& queries,
                   std::int64_t held) const;
  /// That number, after any count of queries.
  static std::int64_t held_after(std::int64_t held, std::int64_t count);

  [[nodiscard]] const float* sums(std::int64_t head) const { return row(head, padded(dim_)); }
  /// The sums of q[i] q[j], for j up to i at least.
  [[nodiscard]] float* row(std::int64_t head, std::int64_t i) const;

  std::int64_t count = 0;  ///< How many queries each head's sums hold.
  Buffer memory;

 private:
  std::int64_t dim_ = 0;
};

}  // namespace spanstep::internal::kv
