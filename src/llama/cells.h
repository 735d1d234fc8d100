// llama.cpp keeps each token's keys and values in a numbered cell, and says by a mask which cells
// a query sees.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "spanstep/view.h"

namespace spanstep::llama {

enum Side { kKeys, kValues };
inline constexpr std::array kSides = {kKeys, kValues};

/// A cell has a row of [kv_heads, dim] numbers for each side.
struct RowShape {
  [[nodiscard]] std::int64_t width(Side side) const { return kv_heads * dims[side]; }

  /// `count` rows, in the shape that `KvCache` takes.
  template <class T>
  [[nodiscard]] ViewOf<T> view_of(Side side, T* rows, std::int64_t count) const {
    return strided(rows, 3, {kv_heads, count, dims[side]}, {dims[side], width(side), 1});
  }

  std::int64_t kv_heads;
  std::array<std::int64_t, 2> dims;
};

/// A set of cells, written as a row of llama.cpp's f16 mask. Cells past its end are outside.
class CellSet {
 public:
  using Mark = std::uint16_t;
  static constexpr Mark kInside = 0;
  static constexpr Mark kOutside = 0xFC00;  ///< -infinity

  explicit CellSet(std::span<const Mark> marks) : marks_(marks) {}

  [[nodiscard]] std::span<const Mark> marks() const { return marks_; }
  [[nodiscard]] bool contains(std::int64_t cell) const {
    return cell < std::ssize(marks_) && marks_[cell] == kInside;
  }

  [[nodiscard]] std::int64_t count(Mark wanted) const {
    std::int32_t found = 0;
    for (const Mark mark : marks_) found += mark == wanted ? 1 : 0;
    return found;
  }

  /// The end of a run of cells from `first` on that are all inside or all outside, up to `limit`.
  [[nodiscard]] std::int64_t end_of_run(std::int64_t first, std::int64_t limit) const {
    if (first >= std::ssize(marks_)) return limit;
    constexpr int kBlock = 16;
    const std::int64_t last = std::min<std::int64_t>(limit, std::ssize(marks_));
    std::int64_t end = first + 1;
    while (end + kBlock <= last &&
           std::memcmp(&marks_[end - 1], &marks_[end], kBlock * sizeof(Mark)) == 0)
      end += kBlock;
    while (end < last && marks_[end] == marks_[first]) ++end;
    return end;
  }

  /// Whether this is `other` with one more cell. Both have the same length.
  [[nodiscard]] bool equals_plus_cell(const CellSet& other, std::int64_t cell) const {
    return contains(cell) && bytes(0, cell) == other.bytes(0, cell) &&
           bytes(cell + 1, marks_.size()) == other.bytes(cell + 1, marks_.size());
  }

 private:
  /// Strings are compared many bytes at a time.
  [[nodiscard]] std::string_view bytes(std::size_t first, std::size_t end) const {
    return {reinterpret_cast<const char*>(marks_.data() + first), (end - first) * sizeof(Mark)};
  }

  std::span<const Mark> marks_;
};

/// Room for a set that is being made.
using Marks = std::vector<CellSet::Mark>;

}  // namespace spanstep::llama
