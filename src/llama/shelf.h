// A state that llama.cpp saves holds plain rows. So that restoring it need not quantize them again,
// the segments that it was read from are kept, with a hash of each row. A restored cell whose keys
// and values both have a kept token's hashes becomes that token again, whichever cell it is.
#pragma once

#include <list>
#include <memory>

#include "llama/segment.h"

namespace spanstep::llama {

/// Of a cell's keys, and of its values.
using RowHashes = std::array<std::size_t, 2>;

std::size_t hash_of(std::span<const Float16> row);

/// What one layer keeps, for all of its streams.
class Shelf {
 public:
  /// A segment as it was when it was read. The two share their closed pages.
  struct Item {
    KvCache cache;
    bool takes_new_tokens;
    std::vector<RowHashes> hashes;  ///< For each token; zeros until it is read.
    bool is_new = true;
  };
  struct Row {
    RowHashes hashes;
    std::int64_t cell;
  };

  /// Beyond `most_tokens`, the items that were last used longest ago go.
  explicit Shelf(std::int64_t most_tokens) : most_tokens_(most_tokens) {}

  /// The caller fills in the hashes, before the next `tidy`.
  std::shared_ptr<Item> keep(const Segment& segment);
  /// Drops the items that a new one continues, as a conversation's turn continues the one before.
  void tidy();
  /// Segments for those of the rows that it knows, in the order of their last cells.
  std::list<Segment> recognize(std::span<const Row> rows);

  [[nodiscard]] std::int64_t allocated_bytes() const;

 private:
  std::int64_t most_tokens_;
  std::list<std::shared_ptr<Item>> items_;  ///< The last used comes first.
};

}  // namespace spanstep::llama
