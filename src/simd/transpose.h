#pragma once

#include "simd/simd.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

using SquareTag = hn::CappedTag<float, 8>;

/// The side of the square that `transpose_square` moves.
constexpr std::int64_t kSquare = hn::MaxLanes(SquareTag());

/// to[j][i] = from[i][j], bit for bit.
SPANSTEP_INLINE void transpose_square(const float* from, std::int64_t from_stride, float* to,
                                      std::int64_t to_stride) {
#if HWY_TARGET == HWY_SCALAR
  static_cast<void>(from_stride + to_stride);
  std::memcpy(to, from, sizeof(float));
#else
  // Four columns at a time. With eight lanes, rows i and i + 4 share a register, so that no
  // shuffle has to cross its halves.
  const SquareTag tag;
  const hn::Repartition<std::uint64_t, SquareTag> pairs;
  for (std::int64_t column = 0; column < kSquare; column += 4) {
    const auto row = [&](std::int64_t i) SPANSTEP_LAMBDA {
      const hn::Full128<float> four;
      const float* start = from + i * from_stride + column;
#if HWY_MAX_BYTES >= 32
      return hn::Combine(tag, hn::LoadU(four, start + 4 * from_stride), hn::LoadU(four, start));
#else
      return hn::LoadU(four, start);
#endif
    };
    const auto emit = [&](std::int64_t j, auto upper_rows, auto lower_rows) SPANSTEP_LAMBDA {
      const auto a = hn::BitCast(pairs, upper_rows);
      const auto b = hn::BitCast(pairs, lower_rows);
      float* start = to + (column + j) * to_stride;
      hn::StoreU(hn::BitCast(tag, hn::InterleaveLower(pairs, a, b)), tag, start);
      hn::StoreU(hn::BitCast(tag, hn::InterleaveUpper(pairs, a, b)), tag, start + to_stride);
    };
    const auto r0 = row(0);
    const auto r1 = row(1);
    const auto r2 = row(2);
    const auto r3 = row(3);
    emit(0, hn::InterleaveLower(tag, r0, r1), hn::InterleaveLower(tag, r2, r3));
    emit(2, hn::InterleaveUpper(tag, r0, r1), hn::InterleaveUpper(tag, r2, r3));
  }
#endif
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
