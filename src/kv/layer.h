// What a `KvCache` holds. Its calls have been checked, and each changes nothing if it throws.
#pragma once

#include <vector>

#include "base/fields.h"
#include "kv/open_page.h"
#include "kv/query_statistics.h"
#include "kv/scratch.h"

namespace spanstep::internal {

Fields fields_of(KvOptions& options);

/// All that changes as tokens come and go. A copy allocates nothing: it shares the memory, and
/// whoever writes to a shared part first takes its own copy of that part. So a fork is such a copy,
/// and so is the state to which a failed `extend` returns.
///
/// In the order of their numbers, the tokens are:
///
///   | sinks     | dropped by the window | in closed pages | newest    |
///   0           sink_tokens                               closed_end  tokens
///
/// The sinks and the newest are in the open page.
struct KvContents {
  std::int64_t tokens = 0;
  std::int64_t closed_end = 0;  ///< Never before the end of the sinks, even while they are to come.
  kv::Shared<std::vector<kv::Page>> page_table = {};
  kv::OpenPage open = {};
  kv::QueryStatistics statistics = {};
};

struct KvLayer : KvContents {
  explicit KvLayer(const KvOptions& checked);

  [[nodiscard]] KvContents& contents() { return *this; }
  /// Makes a new layer a fork of one with the same options.
  void share_contents_of(const KvLayer& parent);

  /// Stores the tokens, and quantizes the pages that they close.
  void append(const kv::KeysAndValues& sides);
  /// Frees the pages outside the window, after a call that appended the tokens from `first` on.
  /// It cannot fail, as `append` has made the page table this layer's alone.
  void drop_old_pages(std::int64_t first);
  void truncate(std::int64_t kept);
  void erase(const kv::TokenRange& gone);

  [[nodiscard]] std::span<const kv::Page> pages() const {
    return page_table ? *page_table : std::span<const kv::Page>();
  }
  /// The closed pages that hold any of these tokens.
  [[nodiscard]] std::span<const kv::Page> pages_of(const kv::TokenRange& range) const;
  /// The next token whose arrival closes a page.
  [[nodiscard]] std::int64_t closing_token() const {
    return std::max(tokens, page_from(closed_end).end + options.draft_tokens - 1);
  }

  /// The tokens of the open page: the sinks, and the newest.
  [[nodiscard]] std::array<kv::TokenRange, 2> open_runs() const {
    return {
        {{0, std::min(tokens, options.sink_tokens)}, {closed_end, std::max(closed_end, tokens)}}};
  }
  [[nodiscard]] std::int64_t open_count() const {
    return open_runs()[0].count() + open_runs()[1].count();
  }
  /// Where the open page has one of its tokens.
  [[nodiscard]] std::int64_t slot_of(std::int64_t token) const {
    return token < options.sink_tokens ? token : options.sink_tokens + token - closed_end;
  }

  [[nodiscard]] kv::TokenRange dropped() const {
    return {options.sink_tokens, pages().empty() ? closed_end : pages().front().tokens.first};
  }
  /// The tokens that the query of a token sees, apart from sinks before its window.
  [[nodiscard]] kv::TokenRange window_of(std::int64_t token) const {
    return {options.window_tokens > 0 ? token + 1 - options.window_tokens : 0, token + 1};
  }

  [[nodiscard]] double faint_share() const {
    return options.faint_share.value_or(1.0 / (1 << std::max<std::int64_t>(options.value_bits, 3)));
  }

  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::int64_t allocated_bytes() const;

  KvOptions options;
  Threads threads;
  kv::PageFormat format;
  kv::Shared<kv::Scratch> scratch{kv::Scratch()};

 private:
  /// The tokens of a whole page that starts at `first`. The first page is shorter by the sinks, so
  /// that pages end on multiples of their length, until a cut shortens one.
  [[nodiscard]] kv::TokenRange page_from(std::int64_t first) const {
    return {first, (first == options.sink_tokens ? 0 : first) + options.page_tokens};
  }
  /// Encodes the pages that these further tokens close.
  [[nodiscard]] std::vector<kv::Page> close_pages(const kv::KeysAndValues& sides) const;
  /// Makes the page table this layer's alone, with room for `count` pages.
  void own_page_table(std::size_t count);
  /// Makes the open page this layer's alone, with at least `slots`, and moves the tokens from
  /// `first` on to the slots after the sinks.
  void own_open_page(std::int64_t first, std::int64_t slots);
  void copy_open_tokens(const kv::TokenRange& run, const kv::OpenPage& to, std::int64_t slot) const;
  /// Calls `body(head, side)` for each head's keys and values, of which it copies `count` tokens.
  template <class Body>
  void for_each_head(std::int64_t count, Body body) const;
};

}  // namespace spanstep::internal
