// Several vectors at once in registers, and sums and maxima across their lanes.
#pragma once

#include "simd/simd.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// Calls `body(0)` to `body(kCount - 1)` with no loop, so that arrays of vectors stay in registers.
template <int kCount, class Body>
SPANSTEP_INLINE void unrolled(Body body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(kCount - 1);
  }
}

/// Calls `body<kRows>(first)` for the rows in fours, and then for the rest.
template <class Body>
SPANSTEP_INLINE void in_fours(std::int64_t rows, Body body) {
  std::int64_t first = 0;
  for (; first + 4 <= rows; first += 4) body.template operator()<4>(first);
  if (rows - first == 3) body.template operator()<3>(first);
  if (rows - first == 2) body.template operator()<2>(first);
  if (rows - first == 1) body.template operator()<1>(first);
}

/// Each lane gets the one whose index differs from its own by the bit `gap`.
SPANSTEP_INLINE V swap_lanes(V x, int gap) {
#if HWY_TARGET != HWY_SCALAR
  // Shuffles within 128 bits are cheaper.
  if (gap == 1) return hn::Shuffle2301(x);
  if (gap == 2) return hn::Shuffle1032(x);
#endif
  return hn::TableLookupLanes(x, hn::IndicesFromVec(kF, hn::Iota(kI, 0) ^ hn::Set(kI, gap)));
}

/// Combines the lanes of each of up to four vectors, and gives the result to all its lanes. The
/// vectors share their shuffles, and the order is the same for each.
template <int kRows, class Combine>
SPANSTEP_INLINE void across_lanes([[maybe_unused]] V (&x)[kRows],
                                  [[maybe_unused]] Combine combine) {
#if HWY_TARGET != HWY_SCALAR
  const auto fold = [&](V a, V b) SPANSTEP_LAMBDA {
    return combine(hn::InterleaveLower(kF, a, b), hn::InterleaveUpper(kF, a, b));
  };
  V all = fold(fold(x[0], x[2 % kRows]), fold(x[1 % kRows], x[3 % kRows]));
  if (kLanes > 4) all = combine(all, swap_lanes(all, 4));
  if (kLanes > 8) all = combine(all, swap_lanes(all, 8));
  const V each[] = {hn::Broadcast<0>(all), hn::Broadcast<1>(all), hn::Broadcast<2>(all),
                    hn::Broadcast<3>(all)};
  unrolled<kRows>([&](int n) SPANSTEP_LAMBDA { x[n] = each[n]; });
#endif
}

template <int kRows>
SPANSTEP_INLINE void sum_across_lanes(V (&x)[kRows]) {
  across_lanes(x, [](V a, V b) SPANSTEP_LAMBDA { return hn::Add(a, b); });
}

template <int kRows>
SPANSTEP_INLINE void max_across_lanes(V (&x)[kRows]) {
  across_lanes(x, [](V a, V b) SPANSTEP_LAMBDA { return hn::Max(a, b); });
}

/// Adding this rounds a small float to an integer, and leaves that in the sum's low bits.
constexpr float kRounder = 0x1.8p23F;

/// Stores each lane's lowest byte.
SPANSTEP_INLINE void store_low_bytes(VU x, void* to) {
  const hn::Rebind<std::uint8_t, Floats> bytes;
  hn::StoreU(hn::TruncateTo(bytes, x), bytes, static_cast<std::uint8_t*>(to));
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
