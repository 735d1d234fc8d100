// One layer's cells in one of llama.cpp's streams, which any number of sequences may share.
//
// llama.cpp tells a device neither which sequence a cell belongs to, nor that it was removed. So a
// cell is kept until it is written again, and the masks decide only where new tokens go: a wrong
// guess there costs time, and never a result. A cell that has been written is in one of two places:
//
// - In a segment. A sequence's tokens follow each other in one, which is split where sequences
// part.
// - Loose, in llama.cpp's own f16 tensors, where a restore or a context shift leaves it. Before the
//   next batch, the loose cells become a segment of 8 bits. They were quantized once already, and
//   doing that again with few bits would add as much error again, at every restore.
#pragma once

#include <array>
#include <functional>
#include <list>

#include "llama/segment.h"

namespace spanstep::llama {

enum Side { kKeys, kValues };
inline constexpr std::array kSides = {kKeys, kValues};

/// A stream's part of llama.cpp's tensors.
struct Rows {
  std::array<Float16*, 2> data;  ///< For each side, [cells, kv_heads, dim].
  std::int64_t cells;
  std::function<void()> release;  ///< Returns their memory to the system.
};

class Stream {
 public:
  /// `options` has a `value_dim` and one sink. The segments use the scratch of `scratch`.
  Stream(const KvOptions& options, Rows rows, const KvCache& scratch);

  [[nodiscard]] std::int64_t dim(Side side) const {
    return side == kKeys ? options_.head_dim : options_.value_dim;
  }
  /// The numbers in a cell's row.
  [[nodiscard]] std::int64_t width(Side side) const { return options_.kv_heads * dim(side); }
  /// `count` rows, in the shape that `KvCache` takes.
  template <class T>
  [[nodiscard]] ViewOf<T> view_of(Side side, T* rows, std::int64_t count) const {
    return strided(rows, 3, {options_.kv_heads, count, dim(side)}, {dim(side), width(side), 1});
  }

  /// Copies out the rows of `count` cells. Those that were never written are zeros.
  void read(Side side, std::int64_t first, std::int64_t count, Float16* out);
  /// Makes cells loose, for a caller who writes both of their rows.
  void loosen(std::int64_t first, std::int64_t count);
  /// The same for one cell, and writes one of its rows.
  void write(Side side, std::int64_t cell, std::span<const float> numbers);
  /// Makes these cells loose, with the numbers that they have.
  void unpack(const CellSet& cells);
  /// Moves the loose cells to a segment, but for any that are not finite.
  void pack();
  void forget(std::span<const std::int64_t> cells);
  /// Takes the cells of a stream of the same layer, whose memory the two then share.
  void copy_from(Stream& other);

  /// Packs, tidies and sets the threads.
  void begin_batch(int threads);
  /// The segment for a new token that sees these cells.
  Segment& segment_to_extend(const CellSet& seen);
  /// Calls `visit(segment, runs)` for each segment that holds any of these cells.
  template <class Visit>
  void for_each_seen(const CellSet& seen, Visit visit) {
    for (Segment& segment : segments_) {
      const std::vector<KvRange> runs = segment.tokens_of(seen);
      if (runs.empty()) continue;
      segment.last_seen = batches_;
      visit(segment, runs);
    }
  }

  [[nodiscard]] const std::list<Segment>& segments() const { return segments_; }

 private:
  /// Tokens of a segment as rows, so that cells which are read one by one decode each page once.
  struct Decoded {
    const Segment* segment = nullptr;
    std::int64_t first = 0;
    std::array<std::vector<Float16>, 2> rows = {};
  };

  [[nodiscard]] Float16* row(Side side, std::int64_t cell) const {
    return rows_.data[side] + cell * width(side);
  }
  [[nodiscard]] Segment new_segment(const KvOptions& options) const;
  void decode(Segment& segment, const Extent& extent, Side side, Float16* out);
  void forget_packed(const CellSet& cells);
  /// Returns false, and does nothing, if a number is not finite.
  bool pack_into(Segment& segment, std::int64_t first, std::int64_t count);
  /// Each run of tokens costs a query one call, so this gathers the short ones when they are many.
  void gather_short_runs(const CellSet& seen);
  /// Each segment has an open page and statistics, so this gathers small ones that no query sees.
  void gather_leftovers();

  KvOptions options_;
  Rows rows_;
  const KvCache* scratch_;
  std::list<Segment> segments_;  ///< A segment stands after those that it continues.
  Marks loose_;                  ///< Empty if no cell is loose.
  Decoded decoded_;
  std::int64_t batches_ = 0;
};

}  // namespace spanstep::llama
