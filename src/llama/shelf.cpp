#include "llama/shelf.h"

#include <unordered_map>
#include <utility>

namespace spanstep::llama {
namespace {

struct Mixed {
  std::size_t operator()(const RowHashes& hashes) const { return hashes[kKeys] + hashes[kValues]; }
};
/// The rows that have no token yet. Two sequences may bring the same row.
using Wanted = std::unordered_multimap<RowHashes, std::int64_t, Mixed>;

/// The most tokens of an open page. Their rows change when it closes.
std::int64_t open_tokens(const KvCache& cache) {
  return cache.options().page_tokens + cache.options().draft_tokens;
}

/// Whether `next` has all of `old`'s rows, but for a few that a restore can do without.
bool continues(const Shelf::Item& next, const Shelf::Item& old) {
  const auto read = std::ranges::count_if(old.hashes, [](const RowHashes& h) { return h[kKeys]; });
  std::int64_t spare = std::min<std::int64_t>(open_tokens(old.cache), read / 2);
  for (std::size_t t = 0; t < old.hashes.size() && spare >= 0; ++t) {
    const bool is_there = t < next.hashes.size() && next.hashes[t] == old.hashes[t];
    if (old.hashes[t][kKeys] != 0 && !is_there) --spare;
  }
  return spare >= 0;
}

/// About how many of the wanted rows an item has, from a sample that takes in its first.
std::int64_t estimate_matches(const Shelf::Item& item, const Wanted& wanted) {
  const std::int64_t step = std::clamp<std::int64_t>(std::ssize(item.hashes) / 32, 1, 32);
  std::int64_t found = 0;
  for (std::int64_t t = 0; t < std::ssize(item.hashes); t += step)
    found += wanted.contains(item.hashes[t]) ? step : 0;
  return found;
}

}  // namespace

std::size_t hash_of(std::span<const Float16> row) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(row.data()), row.size_bytes()});
}

std::shared_ptr<Shelf::Item> Shelf::keep(const Segment& segment) {
  auto item = std::make_shared<Item>(Item{segment.cache.fork(), segment.takes_new_tokens,
                                          std::vector<RowHashes>(segment.cache.tokens())});
  item->cache.share_scratch(segment.cache);
  items_.push_front(item);
  // An open page and the statistics take about as much memory as four times its tokens in pages.
  std::int64_t tokens = 0;
  items_.remove_if([&](const std::shared_ptr<Item>& kept) {
    tokens += kept->cache.tokens() + 4 * open_tokens(kept->cache);
    return tokens > most_tokens_;
  });
  return item;
}

void Shelf::tidy() {
  for (auto next = items_.begin(); next != items_.end(); ++next) {
    if (!std::exchange((*next)->is_new, false)) continue;
    for (auto old = std::next(next); old != items_.end();)
      old = continues(**next, **old) ? items_.erase(old) : std::next(old);
  }
}

std::list<Segment> Shelf::recognize(std::span<const Row> rows) {
  Wanted wanted(rows.size());
  for (const auto& [hashes, cell] : rows) wanted.emplace(hashes, cell);
  std::list<Segment> segments;
  while (!wanted.empty() && !items_.empty()) {
    std::vector<std::int64_t> matches;
    for (const auto& item : items_) matches.push_back(estimate_matches(*item, wanted));
    const auto most = std::ranges::max_element(matches);
    if (*most == 0) break;
    items_.splice(items_.begin(), items_, std::next(items_.begin(), most - matches.begin()));

    const Item& item = *items_.front();
    Segment& segment = segments.emplace_back(Segment{item.cache.fork(), item.takes_new_tokens});
    segment.cache.share_scratch(item.cache);
    for (std::int64_t token = 0; token < std::ssize(item.hashes); ++token) {
      const auto [first, end] = wanted.equal_range(item.hashes[token]);
      if (first == end) continue;
      // Each time the lowest, so that copies of a sequence keep their cells apart.
      const auto row = std::ranges::min_element(first, end, {}, &Wanted::value_type::second);
      segment.add(row->second, token, 1);
      wanted.erase(row);
    }
    segment.free_dead_tokens();
  }
  segments.sort([](const Segment& a, const Segment& b) {
    return a.extents.back().cell < b.extents.back().cell;
  });
  return segments;
}

std::int64_t Shelf::allocated_bytes() const {
  std::int64_t sum = 0;
  for (const auto& item : items_)
    sum += item->cache.allocated_bytes() + std::ssize(std::as_bytes(std::span(item->hashes)));
  return sum;
}

}  // namespace spanstep::llama
