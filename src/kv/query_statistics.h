// What `observe` gathers for each KV head: the sums of its queries q, and of q q'. They are GPTQ's
// calibration data, from which the encoder builds its Hessian.
#pragma once

#include "exec/threads.h"
#include "kv/page.h"

namespace spanstep::internal::kv {

/// Copies share their memory until one of them observes.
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
  /// With sums of zero, which stand for `count` queries once `bytes()` has been filled.
  QueryStatistics(const PageFormat& format, std::int64_t count);

  /// The size of `bytes()`, once there are queries.
  static std::int64_t bytes_for(const PageFormat& format);

  /// `queries` is [query_heads, tokens, head_dim]. It changes nothing if it throws.
  void observe(const PageFormat& format, const Threads& threads, const ConstView& queries);

  /// How many queries each head's sums hold.
  [[nodiscard]] std::int64_t count() const { return count_; }
  /// The sums of q[i].
  [[nodiscard]] float* sums(std::int64_t head) const { return products(head, padded(dim_)); }
  /// The sums of q[i] q[j], for j from 0 to i.
  [[nodiscard]] float* products(std::int64_t head, std::int64_t i) const;

  [[nodiscard]] std::span<std::byte> bytes() const {
    return memory_ ? memory_->span() : std::span<std::byte>();
  }
  [[nodiscard]] const Shared<Buffer>& memory() const { return memory_; }

 private:
  void observe_head(const PageFormat& format, const ConstView& queries, std::int64_t head) const;

  std::int64_t dim_ = 0;
  std::int64_t count_ = 0;
  Shared<Buffer> memory_;
};

}  // namespace spanstep::internal::kv
