// One attention layer's keys and values, quantized page by page. docs/kv-cache.md has the codec.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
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
  int threads = 0;  ///< 0 is OpenMP's default, or else one a core.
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
};

/// The tokens from `first` up to, but without, `end`.
struct KvRange {
  std::int64_t first = 0;
  std::int64_t end = 0;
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

  /// One layer's attention for n new tokens: `observe`, `append` and `attend` in one call, with
  /// their shapes and limits. Each query sees what it would have seen had the tokens come one at a
  /// time. `out` may share memory with the inputs. After an error, the cache and `out` are as they
  /// were.
  void extend(const ConstView& queries, const ConstView& keys, const ConstView& values,
              double scale, const View& out);

  /// `extend` under a mask: the queries of new token i see only what lies within `ranges[i]`.
  /// `log_sum_exp` is that of `attend_part`.
  void extend_within(const ConstView& queries, const ConstView& keys, const ConstView& values,
                     double scale, std::span<const KvRange> ranges, const View& out,
                     const View& log_sum_exp);

  /// [kv_heads, tokens, head_dim] and [kv_heads, tokens, value_dim], finite and below 1e18 in size.
  /// It closes pages at once, so the queries of a long prompt would then see even their nearest
  /// tokens quantized. `extend` avoids that.
  void append(const ConstView& keys, const ConstView& values);

  /// Takes queries as `attend` does, below 1e15 in size. The keys of pages that close afterwards
  /// get their errors where such queries do not look. Call it before `append`.
  void observe(const ConstView& queries);

  /// out = softmax(scale * queries . keys) . values. `queries` is [query_heads, head_dim] for the
  /// last token, or [query_heads, n, head_dim] for the last n, each of which sees the tokens up to
  /// its own. `out` is the same with `value_dim`. Consecutive query heads share a KV head.
  void attend(const ConstView& queries, double scale, const View& out);

  /// The same within a range of tokens. `log_sum_exp`, which may be none, is f32 with a number for
  /// each query; parts merge by its softmax. A query that sees nothing gets zeros and -infinity.
  void attend_part(const ConstView& queries, double scale, std::int64_t first_token,
                   std::int64_t token_count, const View& out, const View& log_sum_exp);

  /// The same for queries of tokens that need not be in this cache: those of token i see all of
  /// `ranges[i]`, with no causal order or window.
  void attend_within(const ConstView& queries, double scale, std::span<const KvRange> ranges,
                     const View& out, const View& log_sum_exp);

  /// Decodes as many tokens as the views hold, from `first_token` on.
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

  /// Replaces the tokens and statistics by those of a cache that had the same first six options,
  /// `value_dim` and `open_dtype`.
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
