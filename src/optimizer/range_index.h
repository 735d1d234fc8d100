#pragma once

#include <bit>
#include <limits>
#include <set>
#include <tuple>

#include "exec/overlap.h"

namespace spanstep::internal {

/// Ranges of addresses, in which those that meet a given one are found in logarithmic time. They
/// are sorted by size and then by start: of one size, only those that start nearby can reach it.
class RangeIndex {
 public:
  struct Entry {
    int size_bits = 0;  ///< The size is below 2 to this power.
    AddressRange range = {};
    std::size_t owner = 0;

    bool operator<(const Entry& other) const {
      return std::tie(size_bits, range.begin) < std::tie(other.size_bits, other.range.begin);
    }
  };
  using Handle = std::multiset<Entry>::const_iterator;

  Handle add(const AddressRange& range, std::size_t owner) {
    return entries_.insert({size_bits(range), range, owner});
  }
  void erase(Handle handle) { entries_.erase(handle); }

  /// Allocates nothing. Returns whether the range was another.
  bool move(Handle& handle, const AddressRange& range) {
    if (handle->range.begin == range.begin && handle->range.end == range.end) return false;
    auto node = entries_.extract(handle);
    node.value() = {size_bits(range), range, node.value().owner};
    handle = entries_.insert(std::move(node));
    return true;
  }

  /// Calls `visit(owner)` for each that meets `range`. Returns how many it looked at.
  template <class Visit>
  std::int64_t for_each_meeting(const AddressRange& range, Visit visit) const {
    std::int64_t seen = 0;
    // Empty ranges have a size of 0 bits, and meet nothing.
    for (auto entry = entries_.lower_bound({1}); entry != entries_.end();) {
      const int bits = entry->size_bits;
      entry = entries_.lower_bound({bits, {range.begin - (std::int64_t{1} << bits) + 1}});
      for (; entry != entries_.end() && entry->size_bits == bits && entry->range.begin < range.end;
           ++entry, ++seen) {
        if (entry->range.meets(range)) visit(entry->owner);
      }
      entry = entries_.lower_bound({bits + 1, {std::numeric_limits<std::int64_t>::min()}});
    }
    return seen;
  }

 private:
  static int size_bits(const AddressRange& range) {
    const auto bits =
        static_cast<int>(std::bit_width(static_cast<std::uint64_t>(range.end - range.begin)));
    return (bits + 2) / 3 * 3;
  }

  std::multiset<Entry> entries_;
};

}  // namespace spanstep::internal
