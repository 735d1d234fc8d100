// What a `KvCache` holds. Its calls have been checked, and each changes nothing if it throws.
#pragma once

#include <vector>

#include "base/fields.h"
#include "exec/threads.h"
#include "kv/open_page.h"
#include "kv/query_statistics.h"

namespace spanstep::internal {

Fields fields_of(KvOptions& options);

/// In the order of their numbers, the tokens are: the sinks, those that the window has dropped,
/// those of the closed pages, and those of the open one.
struct KvLayer {
  explicit KvLayer(const KvOptions& checked);

  /// Makes a new layer a fork of one with the same options.
  void take_after(const KvLayer& parent);

  void append(const std::array<ConstView, 2>& sides);
  /// [query_heads, tokens, head_dim]
  void observe(const ConstView& queries);
  void read(std::int64_t first, const std::array<View, 2>& sides) const;
  void truncate(std::int64_t kept);

  /// The sinks, and the newest tokens.
  [[nodiscard]] std::array<kv::TokenRange, 2> open_runs() const {
    return {
        {{0, std::min(tokens, options.sink_tokens)}, {closed_end, std::max(closed_end, tokens)}}};
  }
  /// Where the open page has one of those.
  [[nodiscard]] std::int64_t slot_of(std::int64_t token) const {
    return token < options.sink_tokens ? token : options.sink_tokens + token - closed_end;
  }
  [[nodiscard]] std::int64_t open_count() const {
    return open_runs()[0].count() + open_runs()[1].count();
  }

  [[nodiscard]] kv::TokenRange dropped() const {
    return {options.sink_tokens, pages.empty() ? closed_end : pages.front().tokens.first};
  }
  /// What the query of a token sees, beside the sinks before it.
  [[nodiscard]] kv::TokenRange window_of(std::int64_t token) const {
    return {options.window_tokens > 0 ? token + 1 - options.window_tokens : 0, token + 1};
  }
  /// Those that hold any of these tokens.
  [[nodiscard]] std::span<const kv::Page> pages_of(const kv::TokenRange& range) const;

  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::int64_t allocated_bytes() const;

  /// Scratch for a call on `call_tokens` tokens. A step of decoding keeps it for the next; a call
  /// on more gets it in `temporary`, so that a prompt leaves nothing behind.
  std::byte* scratch_for(std::int64_t call_tokens, std::int64_t size, Buffer& temporary) const;

  KvOptions options;
  Threads threads;
  kv::PageFormat format;
  std::int64_t tokens = 0;
  std::int64_t closed_end;  ///< Never before the end of the sinks, even while they are to come.
  std::vector<kv::Page> pages;
  kv::OpenPage open;
  kv::QueryStatistics statistics;
  std::shared_ptr<Buffer> scratch = std::make_shared<Buffer>();

 private:
  /// Encodes the pages that these further tokens close.
  [[nodiscard]] std::vector<kv::Page> close_pages(const std::array<ConstView, 2>& sides) const;
  void copy_open(const kv::TokenRange& run, const kv::OpenPage& to, std::int64_t slot) const;
  /// Leaves the open page with at least `slots`, and the tokens from `first` on after the sinks.
  void make_room(std::int64_t first, std::int64_t slots);
  /// A new open page of `slots`, with the sinks and then the tokens from `first` on.
  [[nodiscard]] kv::OpenPage reopened(std::int64_t first, std::int64_t slots) const;
};

/// The queries of one KV head, out of [query_heads, tokens, dim]: token by token, so that
/// neighbors see nearly the same tokens. Gives one of them, or its place in an output.
inline kernels::Lines query_line(const ConstView& all, std::int64_t group, std::int64_t head,
                                 std::int64_t row) {
  const std::int64_t offset =
      (head * group + row % group) * all.strides[0] + row / group * all.strides[1];
  return {static_cast<std::byte*>(const_cast<void*>(all.data)) + offset * size_of(all.dtype),
          all.dtype, 0, all.strides[2]};
}

}  // namespace spanstep::internal
