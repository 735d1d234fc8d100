#pragma once

#include <deque>
#include <map>

#include "llama/shelf.h"

namespace spanstep::llama {

/// Decodes cells to f16 rows. When sequences take turns, llama.cpp saves each cell by a call of its
/// own, so this keeps an index and the pages that it is in the middle of. It is valid until any of
/// the segments changes.
class Reader {
 public:
  Reader(std::list<Segment>& segments, const RowShape& shape);

  /// Writes the rows of those of the cells that a segment holds, and leaves the others. With a
  /// `shelf`, it keeps there what it has read.
  void read(Side side, std::int64_t first, std::int64_t count, Float16* out,
            Shelf* shelf = nullptr);

  [[nodiscard]] std::int64_t pages_decoded() const { return pages_decoded_; }

 private:
  struct Place : Extent {
    Segment* segment;
  };
  struct Page {
    const KvCache* cache;
    Side side;
    KvRange tokens;
    std::vector<Float16> rows;
  };

  void decode(KvCache& cache, Side side, const KvRange& tokens, Float16* out);
  /// The same for tokens within a page, whose others are likely to be wanted next.
  void copy_from_page(KvCache& cache, Side side, const KvRange& tokens, Float16* out);

  RowShape shape_;
  std::vector<Place> places_;  ///< In the order of their cells.
  std::deque<Page> pages_;
  std::map<const Segment*, std::shared_ptr<Shelf::Item>> kept_;
  std::int64_t pages_decoded_ = 0;
};

}  // namespace spanstep::llama
