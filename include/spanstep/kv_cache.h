// One attention layer's keys and values, quantized page by page. docs/kv-cache.md has the codec.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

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
  /// A page stays in float32 until it is full. Longer ones spend less on their statistics.
  std::int64_t page_tokens = 128;
  /// The first tokens stay in float32 for good: models park much of their attention there.
  std::int64_t sink_tokens = 1;
  int threads = 0;  ///< 0 is OpenMP's default; 1 keeps to the calling thread.
  Isa isa = Isa::automatic;
  Executor* executor = nullptr;  ///< Used in place of OpenMP and `threads`. Not owned.
};

/// Views may have any type and strides. Not for use from two threads at once.
class SPANSTEP_API KvCache {
 public:
  explicit KvCache(const KvOptions& options);
  KvCache(KvCache&& other) noexcept;
  KvCache& operator=(KvCache&& other) noexcept;
  ~KvCache();

  /// Both are [kv_heads, tokens, head_dim], finite and below 1e18 in size. How tokens are divided
  /// among calls makes no difference to the cache.
  void append(const ConstView& keys, const ConstView& values);

  /// out = softmax(scale * queries . keys) . values, over all tokens. Both are
  /// [query_heads, head_dim], and consecutive query heads share a KV head.
  void attend(const ConstView& queries, double scale, const View& out);

  /// Decodes as many tokens as the views hold, from `first_token` on.
  void read(std::int64_t first_token, const View& keys, const View& values);

  /// Keeps the first `tokens`. A full page that this cuts is reopened with its decoded values,
  /// which are quantized a second time when it fills again.
  void truncate(std::int64_t tokens);

  /// The file is replaced in one go. `memory` has `saved_bytes()` bytes.
  void save(const std::filesystem::path& path) const;
  void save(std::span<std::byte> memory) const;
  [[nodiscard]] std::size_t saved_bytes() const;

  /// Replaces the tokens by those of a cache that had the same first six options.
  void load(const std::filesystem::path& path);
  void load(std::span<const std::byte> memory);

  [[nodiscard]] std::int64_t tokens() const;
  /// What the tokens occupy: codes, statistics, and those that are still float32.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] const KvOptions& options() const;

  /// Changes the threads, and nothing else.
  void set_threads(int threads, Executor* executor = nullptr);

 private:
  std::unique_ptr<internal::KvLayer> layer_;
};

}  // namespace spanstep
