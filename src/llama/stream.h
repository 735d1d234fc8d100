// One layer's cells in one of llama.cpp's streams, which any number of sequences may share.
//
// llama.cpp tells a device neither which sequence a cell belongs to, nor that it was removed. So a
// cell is kept until it is written again, and the masks decide only where new tokens go: a wrong
// guess there costs time, and never a result. A cell that has been written is in one of two places:
//
// - In a segment. A sequence's tokens follow each other in one, which splits where sequences part.
// - Loose, in llama.cpp's own f16 tensors, where a restore or a context shift leaves it. Before the
//   next batch, the loose cells that the `Shelf` knows get their pages back, and the rest become a
//   segment of 8 bits. They may have been quantized once already, and doing that again with few
//   bits would add as much error again.
//
// Until then a segment may still hold an older token for a loose cell, which counts for nothing.
#pragma once

#include <array>
#include <functional>
#include <list>
#include <optional>

#include "llama/reader.h"

namespace spanstep::llama {

/// A stream's part of llama.cpp's tensors.
struct Rows {
  std::array<Float16*, 2> data;  ///< For each side, [cells, kv_heads, dim].
  std::int64_t cells;
  std::function<void()> release;  ///< Returns their memory to the system.
};

struct Run {
  Segment* segment;
  KvRange tokens;
};

class Stream {
 public:
  /// `options` has a `value_dim` and one sink. The segments use the scratch of `scratch`.
  Stream(const KvOptions& options, Rows rows, const KvCache& scratch, Shelf& shelf);

  [[nodiscard]] const RowShape& shape() const { return shape_; }

  /// Copies out the rows of `count` cells. Those that were never written are zeros, and those that
  /// were not finite are NaN.
  void read(Side side, std::int64_t first, std::int64_t count, Float16* out);
  /// Makes cells loose, for a caller who writes both of their rows.
  void loosen(std::int64_t first, std::int64_t count);
  /// The same for one cell, and writes one of its rows.
  void write(Side side, std::int64_t cell, std::span<const float> numbers);
  /// Makes these cells loose, with the numbers that they have.
  void unpack(const CellSet& cells);
  /// Gives the loose cells that the shelf knows their tokens back.
  void take_from_shelf();
  /// Moves the loose cells to a segment of 8 bits. Any that are not finite become damaged.
  void pack();
  void forget(std::span<const std::int64_t> cells);
  /// Takes the cells of a stream of the same layer, whose memory the two then share.
  void copy_from(Stream& other);

  /// Packs, tidies and sets the threads.
  void begin_batch(int threads);
  /// The segment for a new token that sees these cells.
  Segment& segment_to_extend(const CellSet& seen);
  /// The runs of tokens that hold these cells. Those of one segment stand together, in order.
  std::vector<Run> runs_of(const CellSet& seen);

  [[nodiscard]] const std::list<Segment>& segments() const { return segments_; }

 private:
  [[nodiscard]] Float16* row(Side side, std::int64_t cell) const {
    return rows_.data[side] + cell * shape_.width(side);
  }
  [[nodiscard]] Segment new_segment(const KvOptions& options) const;
  Reader& reader();
  void forget_packed(const CellSet& cells);
  /// Each run of tokens costs a query one call, so this gathers all but the longest in one segment.
  void gather_short_runs(std::vector<Run> runs);
  /// Each segment has an open page and statistics, so this gathers small ones that no query sees.
  void gather_leftovers();

  KvOptions options_;
  RowShape shape_;
  Rows rows_;
  const KvCache* scratch_;
  Shelf* shelf_;
  std::list<Segment> segments_;  ///< A segment stands after those that it continues.
  Marks loose_;                  ///< Empty if no cell is loose.
  Marks damaged_;                ///< Cells that hold nothing, as their rows were not finite.
  std::optional<Reader> reader_;
  std::int64_t batches_ = 0;
};

}  // namespace spanstep::llama
