#include "kv/layer.h"

#include "kv/encoder.h"
#include "kv/levels.h"

namespace spanstep::internal {

using kv::kKeys;
using kv::kSides;
using kv::kValues;
using kv::Page;
using kv::Side;
using kv::TokenRange;

KvLayer::KvLayer(const KvOptions& checked)
    : KvContents{.closed_end = checked.sink_tokens},
      options(checked),
      threads(checked.threads, checked.executor),
      format(checked) {}

void KvLayer::share_contents_of(const KvLayer& parent) {
  contents() = static_cast<const KvContents&>(parent);
  format.levels = parent.format.levels;
}

std::span<const Page> KvLayer::pages_of(const TokenRange& range) const {
  if (range.empty()) return {};
  const std::span<const Page> all = pages();
  return {
      std::ranges::upper_bound(all, range.first, {}, [](const Page& p) { return p.tokens.end; }),
      std::ranges::lower_bound(all, range.end, {}, [](const Page& p) { return p.tokens.first; })};
}

std::int64_t KvLayer::bytes() const {
  std::int64_t sum = open_count() * format.heads * (format.dims[kKeys] + format.dims[kValues]) *
                     size_of(options.open_dtype);
  for (const Page& page : pages()) sum += format.page_bytes(page.tokens.count());
  return sum;
}

std::int64_t KvLayer::allocated_bytes() const {
  std::int64_t sum = std::int64_t{sizeof(KvLayer)} + allocated_share(open.memory()) +
                     allocated_share(statistics.memory()) +
                     scratch.share_of(scratch->tasks.allocated() + scratch->outputs.allocated());
  if (!page_table) return sum;
  // Pages are divided among the tables that list them, and a table among the layers that hold it.
  auto table_bytes = static_cast<std::int64_t>(page_table->capacity() * sizeof(Page));
  for (const Page& page : pages()) table_bytes += allocated_share(page.memory);
  return sum + page_table.share_of(table_bytes);
}

template <class Body>
void KvLayer::for_each_head(std::int64_t count, Body body) const {
  if (count <= 0) return;
  threads.run(2 * format.heads, count * format.heads * format.widest(),
              [&](std::int64_t task, int /*worker*/) { body(task / 2, kSides[task % 2]); });
}

void KvLayer::copy_open_tokens(const TokenRange& run, const kv::OpenPage& to,
                               std::int64_t slot) const {
  for_each_head(run.count(), [&](std::int64_t head, Side side) {
    copy_tokens(format, open.lines(head, side, slot_of(run.first)), to.lines(head, side, slot),
                run.count(), format.dims[side]);
  });
}

void KvLayer::own_page_table(std::size_t count) {
  if (count == 0 || (page_table.is_exclusive() && count <= page_table->capacity())) return;
  std::vector<Page> own;
  own.reserve(count + count / 2);
  own.assign(pages().begin(), pages().end());
  page_table = kv::Shared(std::move(own));
}

void KvLayer::own_open_page(std::int64_t first, std::int64_t slots) {
  if (open.memory().is_exclusive() && slots <= open.slots()) {
    // The tokens move in runs that do not overlap their new places.
    const std::int64_t shift = first - closed_end;
    for (std::int64_t t = first; shift > 0 && t < tokens; t += shift)
      copy_open_tokens({t, std::min(tokens, t + shift)}, open, slot_of(t - shift));
    return;
  }
  const std::int64_t most = options.sink_tokens + options.page_tokens + options.draft_tokens - 1;
  const std::int64_t grown = std::max(slots, std::min(most, open.slots() * 3 / 2));
  kv::OpenPage own(format, options.open_dtype, slots <= open.slots() ? open.slots() : grown);
  copy_open_tokens(open_runs()[0], own, 0);
  copy_open_tokens({first, tokens}, own, options.sink_tokens);
  open = std::move(own);
}

std::vector<Page> KvLayer::close_pages(const kv::KeysAndValues& sides) const {
  const TokenRange given = {tokens, tokens + sides[kKeys].shape[1]};
  std::vector<Page> closed;
  for (TokenRange next = page_from(closed_end); next.end + options.draft_tokens <= given.end;
       next = page_from(next.end))
    closed.push_back(format.new_page(next));
  if (closed.empty()) return closed;

  // A task encodes one head of one page, whose tokens come from the open page and then the call.
  const std::int64_t count = std::ssize(closed) * format.heads;
  const kv::Tasks tasks(threads, count, [&](Arena& arena) {
    return kv::Encoder(arena, format, statistics, options.page_tokens);
  });
  const auto encode = [&](std::int64_t task, const kv::Encoder& encoder) {
    const Page& page = closed[task / format.heads];
    const std::int64_t head = task % format.heads;
    const TokenRange old = page.tokens.within({0, tokens});
    const TokenRange fresh = page.tokens.within(given);
    for (const Side side : kSides) {
      const kv::FloatMatrix x = encoder.input(side);
      if (!old.empty()) {
        copy_tokens(format, open.lines(head, side, slot_of(old.first)), kv::tokens_in_columns(x, 0),
                    old.count(), x.rows);
      }
      if (!fresh.empty()) {
        copy_tokens(format, kv::tokens_of(sides[side], head, fresh.first - given.first),
                    kv::tokens_in_columns(x, old.count()), fresh.count(), x.rows);
      }
      for (std::int64_t c = 0; c < x.rows; ++c)
        std::fill(x[c] + page.tokens.count(), x[c] + x.columns, 0.0F);
      // The codes are those that the tokens would get had they all waited in the open page.
      if (options.open_dtype != DType::f32) format.kv.round_to_dtype(x, options.open_dtype);
    }
    encoder.encode(page, head);
  };
  const kv::BorrowedMemory memory(scratch->tasks, tasks.bytes(), kv::Retention::release);
  tasks.run(memory.data(), 16 * count * options.page_tokens * format.widest(), encode);
  return closed;
}

void KvLayer::append(const kv::KeysAndValues& sides) {
  const TokenRange given = {tokens, tokens + sides[kKeys].shape[1]};
  if (given.empty()) return;
  std::vector<Page> closed = close_pages(sides);
  const std::int64_t new_closed_end = closed.empty() ? closed_end : closed.back().tokens.end;
  own_page_table(pages().size() + closed.size());
  own_open_page(new_closed_end, std::min(given.end, options.sink_tokens) +
                                    std::max<std::int64_t>(0, given.end - new_closed_end));

  // Nothing fails from here on.
  for (Page& page : closed) page_table->push_back(std::move(page));
  closed_end = new_closed_end;
  tokens = given.end;
  for (const TokenRange& run : open_runs()) {
    const TokenRange fresh = run.within(given);
    for_each_head(fresh.count(), [&](std::int64_t head, Side side) {
      copy_tokens(format, kv::tokens_of(sides[side], head, fresh.first - given.first),
                  open.lines(head, side, slot_of(fresh.first)), fresh.count(), format.dims[side]);
    });
  }
}

void KvLayer::drop_old_pages(std::int64_t first) {
  if (pages().empty()) return;
  // The window must stay whole if that call, or a draft, is taken back.
  const TokenRange window = window_of(std::min(first, tokens - options.draft_tokens) - 1);
  const auto is_seen = [&](const Page& page) { return page.tokens.end > window.first; };
  page_table->erase(page_table->begin(), std::ranges::find_if(*page_table, is_seen));
}

void KvLayer::truncate(std::int64_t kept) {
  if (kept == 0) {
    contents() = {.closed_end = options.sink_tokens};
    // A cache that was loaded may have had other levels.
    format.levels = {kv::curve_levels(options.key_bits), kv::curve_levels(options.value_bits)};
    return;
  }
  if (kept < closed_end) {
    const std::span<const Page> touched = pages_of({0, kept});
    std::vector<Page> rest(touched.begin(), touched.end());
    if (!rest.empty() && rest.back().tokens.end > kept)
      rest.back() = format.without(rest.back(), {kept, rest.back().tokens.end});
    page_table = kv::Shared(std::move(rest));
    closed_end = std::max(kept, options.sink_tokens);
  }
  // What follows a short common start, such as a first token or a template, is a new text too.
  if (kept < options.page_tokens && tokens - kept > options.draft_tokens) statistics = {};
  tokens = kept;
}

void KvLayer::erase(const TokenRange& gone) {
  std::vector<Page> rest;
  std::int64_t end = options.sink_tokens;
  for (const Page& page : pages()) {
    const TokenRange part = page.tokens.within(gone);
    const std::int64_t kept = page.tokens.count() - part.count();
    if (kept == 0) continue;
    rest.push_back({{end, end + kept}, (part.empty() ? page : format.without(page, part)).memory});
    end += kept;
  }
  kv::Shared table(std::move(rest));

  const auto [sinks, newest] = open_runs();
  if (const TokenRange part = newest.within(gone); !part.empty()) {
    kv::OpenPage own(format, options.open_dtype, open_count() - part.count());
    copy_open_tokens(sinks, own, 0);
    copy_open_tokens({newest.first, part.first}, own, options.sink_tokens);
    copy_open_tokens({part.end, newest.end}, own, slot_of(part.first));
    open = std::move(own);
  }
  page_table = std::move(table);
  closed_end = end;
  tokens -= gone.count();
}

}  // namespace spanstep::internal
