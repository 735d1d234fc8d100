#pragma once

#include <vector>

#include "llama/cells.h"
#include "spanstep/kv_cache.h"

namespace spanstep::llama {

/// Consecutive cells that are consecutive tokens of a segment.
struct Extent {
  std::int32_t cell;
  std::int32_t token;
  std::int32_t count;
};

/// A `KvCache`, and which cell each of its tokens is. A token whose cell was written again is dead:
/// it is in no extent, and waits to be erased.
struct Segment {
  /// Gives `count` cells to the tokens from `token` on, which follow all that have one.
  void add(std::int64_t cell, std::int64_t token, std::int64_t count);

  /// The tokens of these cells, in order and in as few ranges as can hold them.
  [[nodiscard]] std::vector<KvRange> tokens_of(const CellSet& cells) const;

  /// Makes the tokens of these cells dead.
  void forget(const CellSet& cells);
  /// Frees those at the end, and the others once they are many.
  void free_dead_tokens();

  /// Moves the tokens from `token` on, which is not the first, to a new segment.
  [[nodiscard]] Segment split_off(std::int64_t token);

  /// Calls `visit(piece, inside)` for pieces of the extents, each all inside the set or all
  /// outside.
  template <class Visit>
  void for_each_piece(const CellSet& cells, Visit visit) const {
    for (const auto [first, token, count] : extents) {
      for (std::int32_t cell = first; cell < first + count;) {
        const auto end = static_cast<std::int32_t>(cells.end_of_run(cell, first + count));
        visit(Extent{cell, token + cell - first, end - cell}, cells.contains(cell));
        cell = end;
      }
    }
  }

  KvCache cache;
  bool takes_new_tokens = true;
  std::vector<Extent> extents = {};  ///< In the order of their tokens.
  std::int64_t last_seen = 0;        ///< The last batch in which a query saw any of it.
};

}  // namespace spanstep::llama
