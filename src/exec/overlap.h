// Whether strided views share memory. Interleaved slices of one buffer do not.
#pragma once

#include <cstdint>

#include "spanstep/view.h"

namespace spanstep::internal {

/// The addresses [begin, end) that enclose a view.
struct AddressRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] bool meets(const AddressRange& other) const {
    return begin < other.end && other.begin < end;
  }
};

AddressRange address_range(const ConstView& view);

/// Both are exact, except that strides too irregular to settle quickly count as overlapping.
bool overlaps(const ConstView& a, const ConstView& b);
bool overlaps_itself(const ConstView& view);

}  // namespace spanstep::internal
