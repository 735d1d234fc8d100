// One attention layer's keys and values, quantized page by page. docs/kv-cache.md has the codec.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include "spanstep/error.h"
#include "spanstep/runtime.h"
#include "spanstep/view.h"

namespace spanstep {

namespace internal {
struct KvLayer;
}  // namespace internal

struct KvOptions {
  std::int64_t kv_heads = 0;  ///< Required.
  std::int64_t head_dim = 0;  ///< Required.
  std::int64_t key_bits = 4;  ///< 1 to 8.
  std::int64_t value_bits = 4;
  /// Tokens are quantized a page at a time. Longer ones spend less on their statistics.
  std::int64_t page_tokens = 128;
  /// The first tokens are never quantized: models park much of their attention there. Below
  /// `page_tokens`.
  std::int64_t sink_tokens = 1;
  int threads = 0;  ///< 0 is one for each core that the process may use.
  Isa isa = Isa::automatic;
  Executor* executor = nullptr;  ///< Used in place of OpenMP and `threads`. Not owned.
  std::int64_t value_dim = 0;    ///< The width of the values, where it is not `head_dim`.
  /// The type of the tokens that are not quantized: the sinks and the newest. 16 bits halve their
  /// memory, and lose nothing of a model that computes in that type. For any other, prefer f16.
  DType open_dtype = DType::f32;
  /// A page closes once this many tokens follow it. So a query sees at least so many unquantized,
  /// and a draft of that length can be taken back without cutting a page.
  std::int64_t draft_tokens = 32;
  /// A query sees this many tokens, its own included, and the sinks. Older pages are freed, but
  /// tokens keep their numbers. 0 is no window.
  std::int64_t window_tokens = 0;
  /// Scores become c tanh(score / c), after the scale. 0 is no cap.
  double soft_cap = 0;
  /// Every key is scored, but a page that gets next to none of a query's weight gives the mean of
  /// its values, which saves their product. At most this share of the weight is treated so, at any
  /// length. 0 turns it off. If not given, it is 2^-value_bits, and at most 1/8.
  std::optional<double> faint_share = {};
};

/// The tokens from `first` up to, but without, `end`.
struct KvRange {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

/// One call of attention: out = softmax(scale * queries . keys) . values. Consecutive query heads
/// share a KV head.
struct KvRequest {
  /// [query_heads, head_dim] for one token, or [query_heads, n, head_dim] for n.
  ConstView queries = {};
  double scale = 1;
  View out = {};  ///< Like the queries, with `value_dim`. It may share memory with the inputs.
  /// If given, the n tokens are new. They are observed and appended, with the shapes and limits of
  /// those calls, and each query sees what it would have seen had they come one at a time.
  ConstView keys = {};
  ConstView values = {};
  /// If given, no query sees a token outside the first, and token i's none outside `ranges[i]`.
  std::optional<KvRange> range = {};
  std::optional<std::span<const KvRange>> ranges = {};
  /// The n are the cache's last tokens, and each sees those up to its own, within the window. If
  /// not, they need not be in this cache, and see all of their ranges. New tokens are causal.
  bool is_causal = true;
  /// If given: f32, with a number for each query, by whose softmax the results of several ranges
  /// merge. A query that sees nothing gets zeros and -infinity.
  View log_sum_exp = {};
};

/// Views may have any type and strides. Not for use from two threads at once.
class SPANSTEP_API KvCache {
 public:
  explicit KvCache(const KvOptions& options);
  KvCache(KvCache&& other) noexcept;
  KvCache& operator=(KvCache&& other) noexcept;
  ~KvCache();

  /// A cache with the same tokens, statistics and options. The two share their memory, but for
  /// scratch, until one of them grows: it then copies the open page and the statistics. They may
  /// run on different threads, if their executor allows that.
  [[nodiscard]] KvCache fork() const;

  /// After an error, the cache and the outputs are as they were.
  void attend(const KvRequest& request);

  /// Short forms of that. These two are for new tokens.
  void extend(const ConstView& queries, const ConstView& keys, const ConstView& values,
              double scale, const View& out) {
    attend({queries, scale, out, keys, values});
  }
  void extend_within(const ConstView& queries, const ConstView& keys, const ConstView& values,
                     double scale, std::span<const KvRange> ranges, const View& out,
                     const View& log_sum_exp) {
    attend({queries, scale, out, keys, values, {}, ranges, true, log_sum_exp});
  }
  /// These two are for the cache's last tokens.
  void attend(const ConstView& queries, double scale, const View& out) {
    attend({queries, scale, out});
  }
  void attend_part(const ConstView& queries, double scale, std::int64_t first_token,
                   std::int64_t token_count, const View& out, const View& log_sum_exp);
  /// This one is not causal.
  void attend_within(const ConstView& queries, double scale, std::span<const KvRange> ranges,
                     const View& out, const View& log_sum_exp) {
    attend({queries, scale, out, {}, {}, {}, ranges, false, log_sum_exp});
  }

  /// [kv_heads, tokens, head_dim] and [kv_heads, tokens, value_dim], finite and below 1e18 in size.
  /// It closes pages at once, so the queries of a long prompt would then see even their nearest
  /// tokens quantized. `extend` avoids that.
  void append(const ConstView& keys, const ConstView& values);

  /// Takes queries as `attend` does, below 1e15 in size. The keys of pages that close afterwards
  /// get their errors where such queries do not look. Call it before `append`.
  void observe(const ConstView& queries);

  /// Decodes as many tokens as the views hold, from `first_token` on. One view may be `{}`.
  void read(std::int64_t first_token, const View& keys, const View& values);

  /// Keeps the first `tokens`, which read as they did and are never quantized again. Keeping none
  /// gives a new cache. Any other cut forgets the observed queries only if it takes more than
  /// `draft_tokens` and leaves fewer than `page_tokens`.
  void truncate(std::int64_t tokens);

  /// Removes tokens after the sinks, in a cache without a window. Later tokens move down to close
  /// the gap. All that stay read as they did, and are never quantized again.
  void erase(const KvRange& range);

  /// The file is replaced in one go. `memory` has `saved_bytes()` bytes.
  void save(const std::filesystem::path& path) const;
  void save(std::span<std::byte> memory) const;
  [[nodiscard]] std::size_t saved_bytes() const;

  /// Replaces the tokens and statistics by those of a saved cache. Its `kv_heads`, `head_dim`,
  /// `value_dim`, bits, `page_tokens`, `sink_tokens` and `open_dtype` must be this one's.
  void load(const std::filesystem::path& path);
  void load(std::span<const std::byte> memory);

  [[nodiscard]] std::int64_t tokens() const;
  /// What the tokens occupy: the closed pages, and those that are not quantized.
  [[nodiscard]] std::int64_t bytes() const;
  /// All that the cache holds on the heap. What several share is divided among them, so that the
  /// sum over caches is right.
  [[nodiscard]] std::int64_t allocated_bytes() const;
  [[nodiscard]] const KvOptions& options() const;

  /// Changes the threads, and nothing else.
  void set_threads(int threads, Executor* executor = nullptr);

  /// From now on uses the scratch of `other`, which may be destroyed first. Caches that share
  /// scratch, such as a model's layers, must not run at the same time.
  void share_scratch(const KvCache& other);

 private:
  std::unique_ptr<internal::KvLayer> layer_;
};

}  // namespace spanstep
