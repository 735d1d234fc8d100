#include "llama/segment.h"

namespace spanstep::llama {

void Segment::add(std::int64_t cell, std::int64_t token, std::int64_t count) {
  const auto narrow = [](std::int64_t number) { return static_cast<std::int32_t>(number); };
  Extent* last = extents.empty() ? nullptr : &extents.back();
  if (last != nullptr && last->cell + last->count == cell && last->token + last->count == token) {
    last->count += narrow(count);
  } else {
    extents.push_back({narrow(cell), narrow(token), narrow(count)});
  }
}

std::vector<KvRange> Segment::tokens_of(const CellSet& cells) const {
  std::vector<KvRange> runs;
  for_each_piece(cells, [&](const Extent& piece, bool inside) {
    if (!inside) return;
    if (runs.empty() || runs.back().end != piece.token) runs.push_back({piece.token, piece.token});
    runs.back().end += piece.count;
  });
  return runs;
}

void Segment::forget(const CellSet& cells) {
  if (tokens_of(cells).empty()) return;
  std::vector<Extent> kept;
  for_each_piece(cells, [&](const Extent& piece, bool inside) {
    if (!inside) kept.push_back(piece);
  });
  extents = std::move(kept);
  free_dead_tokens();
}

void Segment::free_dead_tokens() {
  std::int64_t live = 0;
  for (const Extent& extent : extents) live += extent.count;
  cache.truncate(extents.empty() ? 0 : extents.back().token + extents.back().count);
  // A sliding window kills one token a step, and each erasure copies a page.
  if (cache.tokens() - live <= std::max(cache.options().page_tokens, live / 32)) return;
  for (std::size_t i = extents.size(); i-- > 0;) {
    // The first token is the cache's sink, which stays even when it is dead.
    const std::int32_t first = i == 0 ? 1 : extents[i - 1].token + extents[i - 1].count;
    const std::int32_t dead = extents[i].token - first;
    if (dead <= 0) continue;
    cache.erase({first, first + dead});
    for (Extent& later : std::span(extents).subspan(i)) later.token -= dead;
  }
}

Segment Segment::split_off(std::int64_t token) {
  Segment tail = {.cache = cache.fork(), .last_seen = last_seen};
  tail.cache.share_scratch(cache);
  tail.cache.erase({1, token});  // The sink stays, dead, so the moved tokens start at 1.
  std::vector<Extent> head;
  for (const Extent& extent : extents) {
    const auto before =
        static_cast<std::int32_t>(std::clamp<std::int64_t>(token - extent.token, 0, extent.count));
    if (before > 0) head.push_back({extent.cell, extent.token, before});
    if (before < extent.count)
      tail.add(extent.cell + before, extent.token + before - token + 1, extent.count - before);
  }
  cache.truncate(token);
  extents = std::move(head);
  return tail;
}

}  // namespace spanstep::llama
