#pragma once

#include <array>
#include <deque>
#include <list>

#include "llama/segment.h"

namespace spanstep::llama {

/// Decodes cells to f16 rows. When sequences take turns, llama.cpp saves each cell by a call of its
/// own, so this keeps an index and the pages that it is in the middle of. It is valid until any of
/// the segments changes.
class Reader {
 public:
  Reader(std::list<Segment>& segments, const RowShape& shape);

  /// Writes the rows of those of the cells that a segment holds, and leaves the others.
  void read(Side side, std::int64_t first, std::int64_t count, Float16* out);

  [[nodiscard]] std::int64_t pages_decoded() const { return pages_decoded_; }

 private:
  struct Place : Extent {
    KvCache* cache;
  };
  struct Page {
    const KvCache* cache;
    KvRange tokens;
    std::array<std::vector<Float16>, 2> rows;
  };

  std::deque<Page>::iterator page_of(KvCache& cache, std::int64_t token);

  RowShape shape_;
  std::vector<Place> places_;  ///< In the order of their cells.
  std::deque<Page> pages_;
  std::int64_t pages_decoded_ = 0;
};

}  // namespace spanstep::llama
