#include "llama/reader.h"

namespace spanstep::llama {

Reader::Reader(std::list<Segment>& segments, const RowShape& shape) : shape_(shape) {
  for (Segment& segment : segments) {
    for (const Extent& extent : segment.extents) places_.push_back({extent, &segment.cache});
  }
  std::ranges::sort(places_, {}, &Place::cell);
}

std::deque<Reader::Page>::iterator Reader::page_of(KvCache& cache, std::int64_t token) {
  constexpr std::size_t kMostPages = 16;
  const std::int64_t first = token - token % cache.options().page_tokens;
  const auto held = std::ranges::find_if(
      pages_, [&](const Page& page) { return page.cache == &cache && page.tokens.first == first; });
  if (held != pages_.end()) return held;

  const std::int64_t count = std::min(cache.options().page_tokens, cache.tokens() - first);
  Page page = {&cache, {first, first + count}, {}};
  for (const Side side : kSides) page.rows[side].resize(count * shape_.width(side));
  cache.read(first, shape_.view_of(kKeys, page.rows[kKeys].data(), count),
             shape_.view_of(kValues, page.rows[kValues].data(), count));
  ++pages_decoded_;
  if (pages_.size() == kMostPages) pages_.pop_front();
  return pages_.insert(pages_.end(), std::move(page));
}

void Reader::read(Side side, std::int64_t first, std::int64_t count, Float16* out) {
  const std::int64_t width = shape_.width(side);
  const auto end_of = [](const Place& place) { return std::int64_t{place.cell} + place.count; };
  auto place = std::ranges::upper_bound(places_, first, {}, end_of);
  for (; place != places_.end() && place->cell < first + count; ++place) {
    const std::int64_t end = std::min(end_of(*place), first + count);
    for (std::int64_t cell = std::max<std::int64_t>(place->cell, first); cell < end;) {
      const std::int64_t token = place->token + cell - place->cell;
      const auto page = page_of(*place->cache, token);
      const std::int64_t rows = std::min(end - cell, page->tokens.end - token);
      std::copy_n(&page->rows[side][(token - page->tokens.first) * width], rows * width,
                  out + (cell - first) * width);
      if (token + rows == page->tokens.end) pages_.erase(page);
      cell += rows;
    }
  }
}

}  // namespace spanstep::llama
