#include "llama/reader.h"

namespace spanstep::llama {

Reader::Reader(std::list<Segment>& segments, const RowShape& shape) : shape_(shape) {
  for (Segment& segment : segments) {
    for (const Extent& extent : segment.extents) places_.push_back({extent, &segment});
  }
  std::ranges::sort(places_, {}, &Place::cell);
}

void Reader::decode(KvCache& cache, Side side, const KvRange& tokens, Float16* out) {
  const View rows = shape_.view_of(side, out, tokens.end - tokens.first);
  side == kKeys ? cache.read(tokens.first, rows, {}) : cache.read(tokens.first, {}, rows);
  pages_decoded_ += (tokens.end - tokens.first - 1) / cache.options().page_tokens + 1;
}

void Reader::copy_from_page(KvCache& cache, Side side, const KvRange& tokens, Float16* out) {
  constexpr std::size_t kMostPages = 16;
  const std::int64_t width = shape_.width(side);
  const std::int64_t first = tokens.first - tokens.first % cache.options().page_tokens;
  auto page = std::ranges::find_if(pages_, [&](const Page& held) {
    return held.cache == &cache && held.side == side && held.tokens.first == first;
  });
  if (page == pages_.end()) {
    const KvRange all = {first, std::min(first + cache.options().page_tokens, cache.tokens())};
    std::vector<Float16> rows((all.end - first) * width);
    decode(cache, side, all, rows.data());
    if (pages_.size() == kMostPages) pages_.pop_front();
    page = pages_.insert(pages_.end(), {&cache, side, all, std::move(rows)});
  }
  std::copy_n(&page->rows[(tokens.first - first) * width], (tokens.end - tokens.first) * width,
              out);
  if (tokens.end == page->tokens.end) pages_.erase(page);
}

void Reader::read(Side side, std::int64_t first, std::int64_t count, Float16* out, Shelf* shelf) {
  const std::int64_t width = shape_.width(side);
  const auto end_of = [](const Place& place) { return std::int64_t{place.cell} + place.count; };
  auto place = std::ranges::upper_bound(places_, first, {}, end_of);
  for (; place != places_.end() && place->cell < first + count; ++place) {
    KvCache& cache = place->segment->cache;
    const std::int64_t page = cache.options().page_tokens;
    const std::int64_t shift = place->token - place->cell;
    const KvRange tokens = {std::max<std::int64_t>(place->cell, first) + shift,
                            std::min(end_of(*place), first + count) + shift};
    const auto row_of = [&](std::int64_t token) { return out + (token - shift - first) * width; };
    for (std::int64_t token = tokens.first, end = 0; token < tokens.end; token = end) {
      const bool has_whole_pages = token % page == 0 && token + page <= tokens.end;
      end = has_whole_pages ? tokens.end / page * page
                            : std::min(tokens.end, (token / page + 1) * page);
      has_whole_pages ? decode(cache, side, {token, end}, row_of(token))
                      : copy_from_page(cache, side, {token, end}, row_of(token));
    }
    if (shelf == nullptr) continue;
    std::shared_ptr<Shelf::Item>& item = kept_[place->segment];
    if (!item) item = shelf->keep(*place->segment);
    for (std::int64_t token = tokens.first; token < tokens.end; ++token)
      item->hashes[token][side] = hash_of({row_of(token), row_of(token + 1)});
  }
}

}  // namespace spanstep::llama
