#include "llama/stream.h"

namespace spanstep::llama {
namespace {

constexpr std::int64_t kRepackedBits = 8;

/// When a query sees more runs than this, all but the longest are gathered.
constexpr std::size_t kMostRuns = 32;
constexpr std::size_t kLongestRuns = 8;

/// A leftover has fewer tokens than this, and has not been seen for so many batches.
constexpr std::int64_t kLeftoverTokens = 512;
constexpr std::int64_t kLeftoverBatches = 32;
constexpr std::int64_t kMostLeftovers = 8;

/// Adds the cells of a range of a segment's tokens to a set.
void mark_cells(const Segment& segment, const KvRange& tokens, Marks& marks) {
  for (const auto [cell, token, count] : segment.extents) {
    const std::int64_t end = std::min<std::int64_t>(token + count, tokens.end);
    for (std::int64_t t = std::max<std::int64_t>(token, tokens.first); t < end; ++t)
      marks[cell + t - token] = CellSet::kInside;
  }
}

}  // namespace

Stream::Stream(const KvOptions& options, Rows rows, const KvCache& scratch)
    : options_(options), rows_(std::move(rows)), scratch_(&scratch) {}

Segment Stream::new_segment(const KvOptions& options) const {
  Segment segment = {.cache = KvCache(options), .last_seen = batches_};
  segment.cache.share_scratch(*scratch_);
  return segment;
}

void Stream::decode(Segment& segment, const Extent& extent, Side side, Float16* out) {
  const std::int64_t end = extent.token + extent.count;
  for (std::int64_t token = extent.token; token < end;) {
    const std::int64_t first = token - token % options_.page_tokens;
    const std::int64_t held = std::min(options_.page_tokens, segment.cache.tokens() - first);
    auto& [keys, values] = decoded_.rows;
    if (decoded_.segment != &segment || decoded_.first != first) {
      decoded_.segment = nullptr;
      for (const Side each : kSides) decoded_.rows[each].resize(held * width(each));
      segment.cache.read(first, view_of(kKeys, keys.data(), held),
                         view_of(kValues, values.data(), held));
      decoded_.segment = &segment;
      decoded_.first = first;
    }
    const std::int64_t count = std::min(end, first + held) - token;
    out =
        std::copy_n(&decoded_.rows[side][(token - first) * width(side)], count * width(side), out);
    token += count;
  }
}

void Stream::read(Side side, std::int64_t first, std::int64_t count, Float16* out) {
  const auto place_of = [&](std::int64_t cell) { return out + (cell - first) * width(side); };
  std::fill_n(out, count * width(side), Float16{});
  for (Segment& segment : segments_) {
    for (const Extent& extent : segment.extents) {
      const auto from = static_cast<std::int32_t>(std::max<std::int64_t>(extent.cell, first));
      const auto to = static_cast<std::int32_t>(
          std::min<std::int64_t>(extent.cell + extent.count, first + count));
      if (from < to)
        decode(segment, {from, extent.token + from - extent.cell, to - from}, side, place_of(from));
    }
  }
  for (std::int64_t cell = first; cell < first + count; ++cell) {
    if (CellSet(loose_).contains(cell)) std::copy_n(row(side, cell), width(side), place_of(cell));
  }
}

void Stream::loosen(std::int64_t first, std::int64_t count) {
  // A restore may come cell by cell, so the segments forget them later, all at once.
  loose_.resize(rows_.cells, CellSet::kOutside);
  std::fill_n(loose_.begin() + first, count, CellSet::kInside);
}

void Stream::write(Side side, std::int64_t cell, std::span<const float> numbers) {
  loosen(cell, 1);
  std::ranges::transform(numbers, row(side, cell), to_f16);
}

void Stream::forget_packed(const CellSet& cells) {
  decoded_ = {};
  for (Segment& segment : segments_) segment.forget(cells);
  segments_.remove_if([](const Segment& segment) { return segment.extents.empty(); });
}

void Stream::forget(std::span<const std::int64_t> cells) {
  if (cells.empty()) return;
  Marks marks(std::ranges::max(cells) + 1, CellSet::kOutside);
  for (const std::int64_t cell : cells) {
    marks[cell] = CellSet::kInside;
    if (!loose_.empty()) loose_[cell] = CellSet::kOutside;
  }
  forget_packed(CellSet(marks));
}

void Stream::unpack(const CellSet& cells) {
  forget_packed(CellSet(loose_));
  for (Segment& segment : segments_) {
    segment.for_each_piece(cells, [&](const Extent& piece, bool inside) {
      if (!inside) return;
      for (const Side side : kSides) decode(segment, piece, side, row(side, piece.cell));
      loosen(piece.cell, piece.count);
    });
  }
}

bool Stream::pack_into(Segment& segment, std::int64_t first, std::int64_t count) {
  try {
    segment.cache.append(view_of(kKeys, row(kKeys, first), count),
                         view_of(kValues, row(kValues, first), count));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
    return false;
  }
  segment.add(first, segment.cache.tokens() - count, count);
  std::fill_n(loose_.begin() + first, count, CellSet::kOutside);
  return true;
}

void Stream::pack() {
  if (loose_.empty()) return;
  const CellSet loose(loose_);
  forget_packed(loose);
  KvOptions options = options_;
  options.key_bits = options.value_bits = kRepackedBits;
  Segment& segment = segments_.emplace_back(new_segment(options));
  segment.takes_new_tokens = false;
  for (std::int64_t first = 0, end = 0; first < rows_.cells; first = end) {
    end = loose.end_of_likes(first, rows_.cells);
    if (!loose.contains(first) || pack_into(segment, first, end - first)) continue;
    for (std::int64_t cell = first; cell < end; ++cell) pack_into(segment, cell, 1);
  }
  if (segment.extents.empty()) segments_.pop_back();
  if (loose.count(CellSet::kInside) > 0) return;
  loose_ = Marks();
  rows_.release();
}

void Stream::copy_from(Stream& other) {
  other.pack();
  std::list<Segment> copies;
  for (const Segment& segment : other.segments_) {
    copies.push_back({segment.cache.fork(), segment.takes_new_tokens, segment.extents, batches_});
    copies.back().cache.share_scratch(*scratch_);
  }
  segments_ = std::move(copies);
  decoded_ = {};
  loose_ = Marks();
  rows_.release();
}

void Stream::begin_batch(int threads) {
  ++batches_;
  options_.threads = threads;
  for (Segment& segment : segments_) {
    if (segment.cache.options().threads != threads) segment.cache.set_threads(threads);
  }
  gather_leftovers();
  pack();
  decoded_ = {};
}

void Stream::gather_leftovers() {
  const auto is_leftover = [&](const Segment& segment) {
    return segment.cache.tokens() < kLeftoverTokens &&
           batches_ - segment.last_seen > kLeftoverBatches;
  };
  if (std::ranges::count_if(segments_, is_leftover) <= kMostLeftovers) return;
  Marks marks(rows_.cells, CellSet::kOutside);
  for (const Segment& segment : segments_) {
    if (is_leftover(segment)) mark_cells(segment, {0, segment.cache.tokens()}, marks);
  }
  unpack(CellSet(marks));
}

void Stream::gather_short_runs(const CellSet& seen) {
  std::vector<std::pair<const Segment*, KvRange>> all;
  for_each_seen(seen, [&](const Segment& segment, const std::vector<KvRange>& runs) {
    for (const KvRange& run : runs) all.emplace_back(&segment, run);
  });
  if (all.size() <= kMostRuns) return;
  std::ranges::stable_sort(all, {}, [](const auto& it) { return it.second.first - it.second.end; });
  Marks marks(rows_.cells, CellSet::kOutside);
  for (const auto& [segment, run] : std::span(all).subspan(kLongestRuns))
    mark_cells(*segment, run, marks);
  unpack(CellSet(marks));
  pack();
}

Segment& Stream::segment_to_extend(const CellSet& seen) {
  gather_short_runs(seen);
  for (auto next = segments_.end(); next != segments_.begin(); --next) {
    Segment& segment = *std::prev(next);
    if (!segment.takes_new_tokens) continue;
    const std::vector<KvRange> runs = segment.tokens_of(seen);
    if (runs.empty()) continue;
    // What follows may be a rejected draft, or another sequence's.
    if (runs.back().end < segment.cache.tokens())
      segments_.insert(next, segment.split_off(runs.back().end));
    return segment;
  }
  return segments_.emplace_back(new_segment(options_));
}

}  // namespace spanstep::llama
