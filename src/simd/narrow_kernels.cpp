#include "simd/narrow_kernels.h"

#include "simd/convert.h"
#include "simd/lanes.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

constexpr int kBlockVectors = kNarrowBlock / kLanes;
/// The bits of a float32 that a tiny float drops.
constexpr int kDropped = 20;

/// For v = 2^e x with x in [1, 2): floor(e / 2) or the next, in the place of an exponent field.
SPANSTEP_INLINE VU half_exponent(V v) {
  return hn::And(hn::ShiftRight<1>(bits_of(v)), word(0x3F800000));
}
SPANSTEP_INLINE V root_of(V v) { return from_bits(hn::Add(half_exponent(v), word(64U << 23))); }
SPANSTEP_INLINE V inverse_root_of(V v) {
  return from_bits(hn::Sub(word(190U << 23), half_exponent(v)));
}

/// Calls `body(part, first)` for the whole blocks, and then for the last if that is short.
/// The short one's codes go through a buffer, so that no byte after them is touched.
template <class Body>
SPANSTEP_INLINE void for_whole_blocks(const NarrowStrip& strip, bool writes, Body body) {
  const std::int64_t whole = strip.length / kNarrowBlock * kNarrowBlock;
  NarrowStrip part = strip;
  part.length = whole;
  body(part, 0);
  if (whole == strip.length) return;
  std::int8_t buffer[kMaxNarrow][kNarrowBlock] = {};
  part.length = kNarrowBlock;
  part.noise_start += static_cast<std::uint32_t>(whole) * strip.noise_step;
  for (int k = 0; k < strip.count; ++k) {
    part.codes[k] = buffer[k];
    part.scales[k] += whole / kNarrowBlock;
    if (!writes) std::memcpy(buffer[k], strip.codes[k] + whole, strip.length - whole);
  }
  body(part, whole);
  for (int k = 0; writes && k < strip.count; ++k)
    std::memcpy(strip.codes[k] + whole, buffer[k], strip.length - whole);
}

SPANSTEP_INLINE void prefetch_block(const Upcoming& upcoming, std::int64_t first) {
  const char* start = upcoming.start + first * upcoming.width;
  prefetch(start);
  prefetch(start + kNarrowBlock / 2 * upcoming.width);
}

template <int kCount>
[[gnu::noinline]] void widen_blocks(const NarrowStrip from, float* to, Upcoming upcoming) {
  for (std::int64_t first = 0; first < from.length; first += kNarrowBlock) {
    prefetch_block(upcoming, first);
    VI scales[kCount];
    unrolled<kCount>([&](int k) SPANSTEP_LAMBDA {
      const std::uint32_t bits = std::uint32_t{from.scales[k][first / kNarrowBlock]} << 16;
      scales[k] = hn::BitCast(kI, word(k == 0 ? bits : bits - (127U << kDropped)));
      prefetch(from.codes[k] + first + 2 * WideStrip::kLength);
    });
#pragma GCC unroll 4
    for (std::int64_t i = first; i < first + kNarrowBlock; i += kLanes) {
      const auto codes = [&](int k) SPANSTEP_LAMBDA {
        return hn::PromoteTo(kI, hn::LoadU(hn::Rebind<std::int8_t, Floats>(), from.codes[k] + i));
      };
      V moment = hn::Mul(hn::ConvertTo(kF, codes(0)), hn::BitCast(kF, scales[0]));
      unrolled<kCount - 1>([&](int square) SPANSTEP_LAMBDA {
        const VI bits = hn::Add(scales[square + 1], hn::ShiftLeft<kDropped>(codes(square + 1)));
        const V v = hn::BitCast(kF, hn::Max(bits, hn::Zero(kI)));
        store(v, to + (square + 1) * WideStrip::kLength + i);
        if (square == 0) moment = hn::Mul(moment, root_of(v));
      });
      store(moment, to + i);
    }
  }
}

/// Calls `body(b, i)` for each vector of `kBlocks` blocks, where i is the vector's first number.
template <int kBlocks, class Body>
SPANSTEP_INLINE void for_each_vector(Body body) {
#pragma GCC unroll 4
  for (int j = 0; j < kBlockVectors; ++j)
    unrolled<kBlocks>([&](int b) SPANSTEP_LAMBDA { body(b, b * kNarrowBlock + j * kLanes); });
}

/// Rounds blocks of a mean square in place, by the high halves of `noise`.
template <int kBlocks>
SPANSTEP_INLINE void narrow_squares(float* v, const std::uint32_t* noise, std::int8_t* codes,
                                    std::uint16_t* scales) {
  V tops[kBlocks];
  unrolled<kBlocks>([&](int b) SPANSTEP_LAMBDA { tops[b] = splat(0); });
  for_each_vector<kBlocks>([&](int b, std::int64_t i) SPANSTEP_LAMBDA {
    const VU nudged =
        hn::Add(bits_of(load(v + i)), hn::ShiftRight<32 - kDropped>(hn::Load(kU, noise + i)));
    // Unsigned, so that NaN too becomes the largest finite number.
    const V rounded = from_bits(hn::Min(hn::And(nudged, word(~0U << kDropped)), word(0x7F700000)));
    store(rounded, v + i);
    tops[b] = hn::Max(tops[b], rounded);
  });
  max_across_lanes(tops);
  VI floors[kBlocks];
  unrolled<kBlocks>([&](int b) SPANSTEP_LAMBDA {
    scales[b] = static_cast<std::uint16_t>(hn::GetLane(bits_of(tops[b])) >> 16);
    floors[b] = hn::Sub(hn::BitCast(kI, tops[b]), hn::Set(kI, 255 << kDropped));
  });
  for_each_vector<kBlocks>([&](int b, std::int64_t i) SPANSTEP_LAMBDA {
    const VI bits = hn::Max(hn::BitCast(kI, load(v + i)), floors[b]);
    store(hn::BitCast(kF, bits), v + i);
    const VI code = hn::Sub(bits, hn::Add(floors[b], hn::Set(kI, 128 << kDropped)));
    store_low_bytes(hn::ShiftRight<kDropped>(hn::BitCast(kU, code)), codes + i);
  });
}

/// Rounds blocks of a first moment, by the low halves of `noise`. `v` is rounded already.
template <int kBlocks, bool kHasSquare>
SPANSTEP_INLINE void narrow_moments(float* m, const float* v, const std::uint32_t* noise,
                                    std::int8_t* codes, std::uint16_t* scales) {
  V peaks[kBlocks];
  unrolled<kBlocks>([&](int b) SPANSTEP_LAMBDA { peaks[b] = splat(0x1p-119F); });
  for_each_vector<kBlocks>([&](int b, std::int64_t i) SPANSTEP_LAMBDA {
    const V x = kHasSquare ? hn::Mul(load(m + i), inverse_root_of(load(v + i))) : load(m + i);
    if (kHasSquare) store(x, m + i);
    peaks[b] = hn::Max(peaks[b], hn::Abs(x));
  });
  max_across_lanes(peaks);
  V inverses[kBlocks];
  unrolled<kBlocks>([&](int b) SPANSTEP_LAMBDA {
    // Rounded up to a bf16, and a little more, so that no code exceeds 127.
    const VU least_scale = bits_of(hn::Mul(peaks[b], splat(1 / 126.99F)));
    const VU scale = hn::And(hn::Add(least_scale, word(0xFFFF)), word(0xFFFF0000));
    scales[b] = static_cast<std::uint16_t>(hn::GetLane(scale) >> 16);
    inverses[b] = hn::Div(splat(1), from_bits(scale));
  });
  for_each_vector<kBlocks>([&](int b, std::int64_t i) SPANSTEP_LAMBDA {
    // The sum is 256 times the code in its low bits, with a random fraction added.
    const V fixed = hn::MulAdd(load(m + i), inverses[b], splat(kRounder / 256));
    const VU nudged = hn::Add(bits_of(fixed), hn::And(hn::Load(kU, noise + i), word(0xFF)));
    store_low_bytes(hn::ShiftRight<8>(nudged), codes + i);
  });
}

template <int kCount>
[[gnu::noinline]] void narrow_blocks(float* from, const NarrowStrip to, Upcoming upcoming) {
  VU phases = hn::Add(hn::Mul(hn::Iota(kU, 0), word(to.noise_step)), word(to.noise_start));
  in_fours(to.length / kNarrowBlock, [&]<int kBlocks>(std::int64_t block) SPANSTEP_LAMBDA {
    const std::int64_t first = block * kNarrowBlock;
    unrolled<kBlocks>([&](int b)
                          SPANSTEP_LAMBDA { prefetch_block(upcoming, first + b * kNarrowBlock); });
    alignas(64) std::uint32_t noise[kBlocks * kNarrowBlock];
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < kBlocks * kNarrowBlock; i += kLanes) {
      hn::Store(random_bits(phases), kU, noise + i);
      phases = hn::Add(phases, word(to.noise_step * kLanes));
    }
    float* const m = from + first;
    for (int k = 1; k < kCount; ++k)
      narrow_squares<kBlocks>(m + k * WideStrip::kLength, noise, to.codes[k] + first,
                              to.scales[k] + block);
    narrow_moments<kBlocks, (kCount > 1)>(m, m + WideStrip::kLength, noise, to.codes[0] + first,
                                          to.scales[0] + block);
  });
}

void widen(const NarrowStrip& from, WideStrip& to, Upcoming upcoming) {
  SPANSTEP_ASSERT(from.length <= WideStrip::kLength && from.count >= 1 && from.count <= kMaxNarrow);
  constexpr decltype(&widen_blocks<1>) kByCount[] = {widen_blocks<1>, widen_blocks<2>,
                                                     widen_blocks<3>};
  for_whole_blocks(from, false, [&](const NarrowStrip& part, std::int64_t first) SPANSTEP_LAMBDA {
    kByCount[from.count - 1](part, to.moments[0] + first, upcoming);
  });
}

void narrow(WideStrip& from, const NarrowStrip& to, Upcoming upcoming) {
  SPANSTEP_ASSERT(to.length <= WideStrip::kLength && to.count >= 1 && to.count <= kMaxNarrow);
  constexpr decltype(&narrow_blocks<1>) kByCount[] = {narrow_blocks<1>, narrow_blocks<2>,
                                                      narrow_blocks<3>};
  for (int k = 0; k < to.count; ++k) {
    for (std::int64_t i = to.length; i % kNarrowBlock != 0; ++i) from.moments[k][i] = 0;
  }
  for_whole_blocks(to, true, [&](const NarrowStrip& part, std::int64_t first) SPANSTEP_LAMBDA {
    kByCount[to.count - 1](from.moments[0] + first, part, upcoming);
  });
}

}  // namespace

const NarrowKernels kNarrowKernels = {widen, narrow};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
