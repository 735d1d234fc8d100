#include "llama/stream.h"

#include <cmath>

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

bool is_finite(std::span<const Float16> numbers) {
  int exponent = 0;
  for (const Float16 number : numbers) exponent = std::max(exponent, number.bits & 0x7C00);
  return exponent != 0x7C00;
}

void unmark(Marks& marks, std::int64_t first, std::int64_t count) {
  if (!marks.empty()) std::fill_n(marks.begin() + first, count, CellSet::kOutside);
}

}  // namespace

Stream::Stream(const KvOptions& options, Rows rows, const KvCache& scratch, Shelf& shelf)
    : options_(options),
      shape_{options.kv_heads, {options.head_dim, options.value_dim}},
      rows_(std::move(rows)),
      scratch_(&scratch),
      shelf_(&shelf) {}

Segment Stream::new_segment(const KvOptions& options) const {
  Segment segment = {.cache = KvCache(options), .last_seen = batches_};
  segment.cache.share_scratch(*scratch_);
  return segment;
}

Reader& Stream::reader() { return reader_ ? *reader_ : reader_.emplace(segments_, shape_); }

void Stream::read(Side side, std::int64_t first, std::int64_t count, Float16* out) {
  const std::int64_t width = shape_.width(side);
  std::fill_n(out, count * width, Float16{});
  const CellSet loose(loose_);
  for (std::int64_t cell = first, end = 0; cell < first + count; cell = end) {
    end = loose.end_of_run(cell, first + count);
    Float16* to = out + (cell - first) * width;
    if (loose.contains(cell)) {
      std::copy(row(side, cell), row(side, end), to);
    } else {
      reader().read(side, cell, end - cell, to, shelf_);
    }
  }
  for (std::int64_t i = 0; i < count; ++i) {
    if (CellSet(damaged_).contains(first + i)) std::fill_n(out + i * width, width, to_f16(NAN));
  }
}

void Stream::loosen(std::int64_t first, std::int64_t count) {
  // A restore may come cell by cell, so the segments forget them later, all at once.
  loose_.resize(rows_.cells, CellSet::kOutside);
  std::fill_n(loose_.begin() + first, count, CellSet::kInside);
  unmark(damaged_, first, count);
}

void Stream::write(Side side, std::int64_t cell, std::span<const float> numbers) {
  loosen(cell, 1);
  std::ranges::transform(numbers, row(side, cell), to_f16);
}

void Stream::forget_packed(const CellSet& cells) {
  reader_.reset();
  for (Segment& segment : segments_) segment.forget(cells);
  segments_.remove_if([](const Segment& segment) { return segment.extents.empty(); });
}

void Stream::forget(std::span<const std::int64_t> cells) {
  if (cells.empty()) return;
  Marks marks(std::ranges::max(cells) + 1, CellSet::kOutside);
  for (const std::int64_t cell : cells) {
    marks[cell] = CellSet::kInside;
    unmark(loose_, cell, 1);
    unmark(damaged_, cell, 1);
  }
  forget_packed(CellSet(marks));
}

void Stream::unpack(const CellSet& cells) {
  forget_packed(CellSet(loose_));
  for (Segment& segment : segments_) {
    segment.for_each_piece(cells, [&](const Extent& piece, bool inside) {
      if (!inside) return;
      for (const Side side : kSides)
        reader().read(side, piece.cell, piece.count, row(side, piece.cell));
      loosen(piece.cell, piece.count);
    });
  }
}

void Stream::take_from_shelf() {
  shelf_->tidy();
  if (loose_.empty()) return;
  forget_packed(CellSet(loose_));
  std::vector<Shelf::Row> rows;
  for (std::int64_t cell = 0; cell < rows_.cells; ++cell) {
    const auto hash = [&](Side side) { return hash_of({row(side, cell), row(side, cell + 1)}); };
    if (loose_[cell] == CellSet::kInside) rows.push_back({{hash(kKeys), hash(kValues)}, cell});
  }
  std::list<Segment> known = shelf_->recognize(rows);
  for (Segment& segment : known) {
    segment.last_seen = batches_;
    for (const Extent& extent : segment.extents) unmark(loose_, extent.cell, extent.count);
  }
  segments_.splice(segments_.end(), known);
}

void Stream::pack() {
  if (loose_.empty()) return;
  const CellSet loose(loose_);
  forget_packed(loose);
  for (std::int64_t cell = 0; cell < rows_.cells; ++cell) {
    const auto is_sound = [&](Side side) {
      return is_finite({row(side, cell), row(side, cell + 1)});
    };
    if (!loose.contains(cell) || std::ranges::all_of(kSides, is_sound)) continue;
    damaged_.resize(rows_.cells, CellSet::kOutside);
    std::swap(damaged_[cell], loose_[cell]);
  }
  KvOptions options = options_;
  options.key_bits = options.value_bits = kRepackedBits;
  Segment segment = new_segment(options);
  segment.takes_new_tokens = false;
  for (std::int64_t first = 0, end = 0; first < rows_.cells; first = end) {
    end = loose.end_of_run(first, rows_.cells);
    if (!loose.contains(first)) continue;
    segment.add(first, segment.cache.tokens(), end - first);
    segment.cache.append(shape_.view_of(kKeys, row(kKeys, first), end - first),
                         shape_.view_of(kValues, row(kValues, first), end - first));
  }
  if (!segment.extents.empty()) segments_.push_back(std::move(segment));
  loose_ = Marks();
  rows_.release();
}

void Stream::copy_from(Stream& other) {
  other.take_from_shelf();
  other.pack();
  std::list<Segment> copies;
  for (const Segment& segment : other.segments_) {
    copies.push_back({segment.cache.fork(), segment.takes_new_tokens, segment.extents, batches_});
    copies.back().cache.share_scratch(*scratch_);
  }
  segments_ = std::move(copies);
  damaged_ = other.damaged_;
  reader_.reset();
  loose_ = Marks();
  rows_.release();
}

void Stream::begin_batch(int threads) {
  ++batches_;
  options_.threads = threads;
  take_from_shelf();
  for (Segment& segment : segments_) {
    if (segment.cache.options().threads != threads) segment.cache.set_threads(threads);
  }
  gather_leftovers();
  pack();
  reader_.reset();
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

std::vector<Run> Stream::runs_of(const CellSet& seen) {
  std::vector<Run> runs;
  std::int64_t missing = seen.count(CellSet::kInside);
  // The segments whose last cell is seen are likely to hold all, which spares a look at the others.
  for (const bool likely : {true, false}) {
    for (Segment& segment : segments_) {
      if (segment.extents.empty()) continue;
      const Extent& last = segment.extents.back();
      if (missing == 0 || seen.contains(last.cell + last.count - 1) != likely) continue;
      for (const KvRange& tokens : segment.tokens_of(seen)) {
        runs.push_back({&segment, tokens});
        missing -= tokens.end - tokens.first;
        segment.last_seen = batches_;
      }
    }
  }
  return runs;
}

void Stream::gather_short_runs(std::vector<Run> runs) {
  const auto length_of = [](const Run& run) { return run.tokens.end - run.tokens.first; };
  std::ranges::stable_sort(runs, std::greater(), length_of);
  Marks marks(rows_.cells, CellSet::kOutside);
  for (const Run& run : std::span(runs).subspan(kLongestRuns))
    mark_cells(*run.segment, run.tokens, marks);
  unpack(CellSet(marks));
  pack();
}

Segment& Stream::segment_to_extend(const CellSet& seen) {
  std::vector<Run> runs = runs_of(seen);
  if (runs.size() > kMostRuns) {
    gather_short_runs(runs);
    runs = runs_of(seen);
  }
  // The last seen run of the last segment that takes tokens.
  auto chosen = segments_.end();
  std::int64_t seen_end = 0;
  for (auto segment = segments_.begin(); segment != segments_.end(); ++segment) {
    for (const Run& run : runs) {
      if (run.segment != &*segment || !segment->takes_new_tokens) continue;
      chosen = segment;
      seen_end = run.tokens.end;
    }
  }
  if (chosen == segments_.end()) return segments_.emplace_back(new_segment(options_));
  // What follows that run may be a rejected draft, or another sequence's.
  if (seen_end < chosen->cache.tokens())
    segments_.insert(std::next(chosen), chosen->split_off(seen_end));
  return *chosen;
}

}  // namespace spanstep::llama
