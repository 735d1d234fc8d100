#include "kv/layer.h"

#include "kv/encoder.h"
#include "kv/rooms.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

using kv::kSides;
using kv::Side;
using kv::TokenRange;

KvLayer::KvLayer(const KvOptions& checked)
    : options(checked),
      threads(checked.threads, checked.executor),
      format(checked),
      closed_end(checked.sink_tokens) {}

void KvLayer::take_after(const KvLayer& parent) {
  format.levels = parent.format.levels;
  tokens = parent.tokens;
  closed_end = parent.closed_end;
  pages = parent.pages;
  open = parent.reopened(closed_end, open_count());
  if (parent.statistics.count > 0) {
    statistics = kv::QueryStatistics(format);
    statistics.count = parent.statistics.count;
    std::ranges::copy(parent.statistics.memory.span(), statistics.memory.span().begin());
  }
}

std::span<const kv::Page> KvLayer::pages_of(const TokenRange& range) const {
  if (range.empty()) return {};
  return {std::ranges::upper_bound(pages, range.first, {},
                                   [](const kv::Page& page) { return page.tokens.end; }),
          std::ranges::lower_bound(pages, range.end, {},
                                   [](const kv::Page& page) { return page.tokens.first; })};
}

std::int64_t KvLayer::bytes() const {
  std::int64_t sum = open_count() * format.heads *
                     (format.dims[kv::kKeys] + format.dims[kv::kValues]) *
                     size_of(options.open_dtype);
  for (const kv::Page& page : pages) sum += format.page_bytes(page.tokens.count());
  return sum;
}

std::int64_t KvLayer::allocated_bytes() const {
  const auto share = [](const std::shared_ptr<Buffer>& buffer) {
    constexpr std::int64_t kOwner = sizeof(Buffer) + 2 * sizeof(void*);
    return divide_up(buffer->allocated() + kOwner, buffer.use_count());
  };
  auto sum = static_cast<std::int64_t>(sizeof(KvLayer) + pages.capacity() * sizeof(kv::Page));
  for (const kv::Page& page : pages) sum += share(page.memory);
  return sum + share(scratch) + open.memory().allocated() + statistics.memory.allocated();
}

std::byte* KvLayer::scratch_for(std::int64_t call_tokens, std::int64_t size,
                                Buffer& temporary) const {
  constexpr std::int64_t kStepTokens = 16;
  Buffer& buffer =
      call_tokens <= kStepTokens || size <= std::ssize(scratch->span()) ? *scratch : temporary;
  buffer.reserve(size, {"scratch"});
  return buffer.span().data();
}

void KvLayer::copy_open(const TokenRange& run, const kv::OpenPage& to, std::int64_t slot) const {
  for (std::int64_t head = 0; !run.empty() && head < format.heads; ++head) {
    for (const Side side : kSides) {
      copy_tokens(format, open.lines(head, side, slot_of(run.first)), to.lines(head, side, slot),
                  run.count(), format.dims[side]);
    }
  }
}

kv::OpenPage KvLayer::reopened(std::int64_t first, std::int64_t slots) const {
  kv::OpenPage page(format, options.open_dtype, slots);
  copy_open(open_runs()[0], page, 0);
  copy_open({first, tokens}, page, options.sink_tokens);
  return page;
}

void KvLayer::make_room(std::int64_t first, std::int64_t slots) {
  if (slots > open.slots()) {
    const std::int64_t most = options.sink_tokens + options.page_tokens + options.draft_tokens - 1;
    open = reopened(first, std::max(slots, std::min(most, open.slots() * 3 / 2)));
  } else if (first > closed_end) {
    // In runs that do not overlap their new places.
    const std::int64_t shift = first - closed_end;
    for (std::int64_t t = first; t < tokens; t += shift)
      copy_open({t, std::min(tokens, t + shift)}, open, slot_of(t - shift));
  }
}

std::vector<kv::Page> KvLayer::close_pages(const std::array<ConstView, 2>& sides) const {
  const TokenRange given = {tokens, tokens + sides[0].shape[1]};
  std::vector<kv::Page> closed;
  // The first page is shorter by the sinks, so that pages end on multiples of their length.
  TokenRange next = {closed_end,
                     (closed_end == options.sink_tokens ? 0 : closed_end) + options.page_tokens};
  for (; next.end + options.draft_tokens <= given.end;
       next = {next.end, next.end + options.page_tokens})
    closed.push_back(format.new_page(next));
  if (closed.empty()) return closed;

  const std::int64_t tasks = std::ssize(closed) * format.heads;
  const kv::Rooms rooms(threads, tasks, [&](Arena& arena) {
    return kv::Encoder(arena, format, statistics, options.page_tokens);
  });
  Buffer temporary;
  rooms.run(scratch_for(std::numeric_limits<std::int64_t>::max(), rooms.bytes(), temporary),
            16 * tasks * options.page_tokens * format.widest(),
            [&](std::int64_t task, const kv::Encoder& encoder) {
              const kv::Page& page = closed[task / format.heads];
              const std::int64_t head = task % format.heads;
              const TokenRange old = page.tokens.within({0, tokens});
              const TokenRange fresh = page.tokens.within(given);
              for (const Side side : kSides) {
                const kernels::KvRows x = encoder.input(side);
                const kernels::Lines to = kv::columns_of(x.data, DType::f32, x.stride);
                if (!old.empty())
                  copy_tokens(format, open.lines(head, side, slot_of(old.first)), to, old.count(),
                              x.count);
                if (!fresh.empty()) {
                  copy_tokens(format,
                              lines_at(grid_of(sides[side]), {head, fresh.first - tokens, 0}),
                              kv::skip(to, old.count()), fresh.count(), x.count);
                }
                // The room has held other tokens, which may be far larger.
                for (std::int64_t c = 0; c < x.count; ++c)
                  std::fill(x.data + c * x.stride + page.tokens.count(),
                            x.data + (c + 1) * x.stride, 0.0F);
                // As if all had waited in the open page.
                if (options.open_dtype != DType::f32) format.kv.narrow(x, options.open_dtype);
              }
              encoder.encode(page, head);
            });
  return closed;
}

void KvLayer::append(const std::array<ConstView, 2>& sides) {
  const TokenRange given = {tokens, tokens + sides[0].shape[1]};
  std::vector<kv::Page> closed = close_pages(sides);
  const std::size_t page_count = pages.size() + closed.size();
  if (page_count > pages.capacity()) pages.reserve(page_count + page_count / 2);
  const FloatMode mode;
  const std::int64_t open_first = closed.empty() ? closed_end : closed.back().tokens.end;
  const std::int64_t slots =
      std::min(given.end, options.sink_tokens) + std::max<std::int64_t>(0, given.end - open_first);
  make_room(open_first, slots);

  // Nothing fails from here on.
  std::ranges::move(closed, std::back_inserter(pages));
  closed_end = open_first;
  tokens = given.end;
  for (const TokenRange& run : open_runs()) {
    const TokenRange fresh = run.within(given);
    for (std::int64_t head = 0; !fresh.empty() && head < format.heads; ++head) {
      for (const Side side : kSides) {
        copy_tokens(format, lines_at(grid_of(sides[side]), {head, fresh.first - given.first, 0}),
                    open.lines(head, side, slot_of(fresh.first)), fresh.count(), format.dims[side]);
      }
    }
  }
  // The window must stay whole if this append, or a draft, is taken back.
  const TokenRange seen = window_of(std::min(given.first, tokens - options.draft_tokens) - 1);
  pages.erase(pages.begin(), std::ranges::find_if(pages, [&](const kv::Page& page) {
                return page.tokens.end > seen.first;
              }));
}

void KvLayer::observe(const ConstView& queries) {
  const std::int64_t group = queries.shape[0] / format.heads;
  const std::int64_t rows = group * queries.shape[1];
  const std::int64_t dim = format.dims[kv::kKeys];
  const std::int64_t batch = std::min<std::int64_t>(rows, 64);
  const kv::Rooms rooms(threads, format.heads,
                        [&](Arena& arena) { return arena.take<float>(batch * kv::padded(dim)); });
  Buffer temporary;
  std::byte* memory = scratch_for(queries.shape[1], rooms.bytes(), temporary);
  if (statistics.count == 0) statistics = kv::QueryStatistics(format);
  rooms.run(memory, queries.size() * dim / 16, [&](std::int64_t head, float* room) {
    std::fill_n(room, batch * kv::padded(dim), 0.0F);
    for (std::int64_t row = 0, held = statistics.count; row < rows;) {
      const std::int64_t count =
          std::min({batch, rows - row, kv::QueryStatistics::kHorizon - held});
      for (std::int64_t i = 0; i < count; ++i, ++row)
        format.memory.copy(query_line(queries, group, head, row), {room + i * kv::padded(dim)}, 1,
                           dim);
      held = statistics.add(format, head, {room, kv::padded(dim), count}, held);
    }
  });
  statistics.count = kv::QueryStatistics::held_after(statistics.count, rows);
}

void KvLayer::read(std::int64_t first, const std::array<View, 2>& sides) const {
  const TokenRange wanted = {first, first + sides[0].shape[1]};
  const std::span<const kv::Page> closed = pages_of(wanted);
  const std::int64_t width = kv::padded(options.page_tokens);
  const std::int64_t area = width * kv::padded(format.widest());
  // The last task of each head takes its open tokens.
  const kv::Rooms rooms(threads, (std::ssize(closed) + 1) * format.heads, [&](Arena& arena) {
    return std::pair(arena.take<float>(area + kernels::kPad),
                     kv::take_lane_floats(arena, format.widest(), width));
  });
  Buffer temporary;
  std::byte* memory =
      scratch_for(std::numeric_limits<std::int64_t>::max(), rooms.bytes(), temporary);
  rooms.run(memory, 4 * sides[0].size(), [&](std::int64_t task, const auto& room) {
    const std::int64_t head = task % format.heads;
    const auto& [numbers, floats] = room;
    for (const Side side : kSides) {
      const std::int64_t dim = format.dims[side];
      const std::int64_t stride = side == kv::kKeys ? width : kv::padded(dim);
      const kernels::Lines decoded = side == kv::kKeys
                                         ? kv::columns_of(numbers, DType::f32, stride)
                                         : kernels::Lines{numbers, DType::f32, stride};
      const auto give = [&, all = room.first](std::int64_t start, const TokenRange& part) {
        format.pages.saturate(all, area, sides[side].dtype);
        copy_tokens(format, kv::skip(decoded, part.first - start),
                    lines_at(grid_of(sides[side]), {head, part.first - first, 0}), part.count(),
                    dim);
      };
      if (task / format.heads < std::ssize(closed)) {
        const kv::Page& page = closed[task / format.heads];
        const kernels::KvLane lane = format.lane(page, head, side);
        format.kv.unpack(lane, floats);
        format.kv.decode(lane, floats, {numbers, stride});
        give(page.tokens.first, page.tokens.within(wanted));
        continue;
      }
      for (const TokenRange& run : open_runs()) {
        const TokenRange all = run.within(wanted);
        for (std::int64_t start = all.first; start < all.end; start += width) {
          const TokenRange part = all.within({start, start + width});
          copy_tokens(format, open.lines(head, side, slot_of(start)), decoded, part.count(), dim);
          give(start, part);
        }
      }
    }
  });
}

void KvLayer::truncate(std::int64_t kept) {
  if (kept < closed_end) {
    const std::size_t count = pages_of({0, kept}).size();
    if (count > 0 && pages[count - 1].tokens.end > kept)
      pages[count - 1] = format.cut(pages[count - 1], kept);
    pages.resize(count);
    closed_end = std::max(kept, options.sink_tokens);
  }
  tokens = kept;
}

}  // namespace spanstep::internal
