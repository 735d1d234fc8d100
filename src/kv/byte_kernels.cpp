// Products with codes of up to 4 bits, in bytes. A mask, a shift and a table look-up turn a word of
// codes into two quads, each four rows of a column's levels. The other factor, a, is rounded to
// bytes, so that one instruction multiplies a quad and adds it up. All sums are exact.
#include <cstddef>

#include "kv/codes.h"

#if SPANSTEP_HAS_BYTE_PRODUCTS

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

constexpr hn::ScalableTag<std::uint8_t> kU8;

/// The rows of two words, which a product takes at a time.
constexpr std::int64_t kGroup = 16;

/// x86 multiplies an unsigned byte by a signed one, and Arm two signed ones. So on x86 a signed a
/// meets levels with a bias, whose part of the sum is then taken away.
constexpr bool kMixesSigns = HWY_ARCH_X86 != 0;
/// AVX2 adds a group's even rows in 16 bits, and likewise its odd rows, which halves its
/// multiplications. It rounds a more coarsely, so that those sums fit.
constexpr bool kHasShortSums = HWY_TARGET == HWY_AVX2;

/// A chunk of a's columns. Each row is rounded to whole multiples of its own unit.
struct ByteRows {
  alignas(64) std::uint8_t quads[kTileQueries][kChunkDepth];
  /// For short sums: at a group's first quad, the bias's part of each of the two sums, negated.
  alignas(64) std::int32_t group_biases[kHasShortSums ? kTileQueries : 1][kChunkDepth / 4];
  std::int32_t biases[kTileQueries];  ///< The bias's part of a whole sum, negated.
  float units[kTileQueries];  ///< The row's unit times the levels': that of a sum of products.
};

SPANSTEP_INLINE VI quad_at(const void* bytes) {
  std::int32_t quad;
  std::memcpy(&quad, bytes, sizeof quad);
  return hn::Set(kI, quad);
}

/// The vector of a's row from `r` on, with each eight in the order of a word's two quads.
SPANSTEP_INLINE V load_as_quads(const float* row, std::int64_t r) {
  if constexpr (kLanes == 4) {
    const V low = load(row + r / 8 * 8);
    const V high = load(row + r / 8 * 8 + 4);
    return r % 8 == 0 ? hn::InterleaveLower(kF, low, high) : hn::InterleaveUpper(kF, low, high);
  }
  alignas(64) static constexpr std::int32_t kOrder[] = {0, 4,  1, 5,  2,  6,  3,  7,
                                                        8, 12, 9, 13, 10, 14, 11, 15};
  return hn::TableLookupLanes(load(row + r), hn::IndicesFromVec(kF, hn::Load(kI, kOrder)));
}

/// The least unit, lane by lane, under which a group of a's numbers and its sums fit.
template <bool kSigned>
SPANSTEP_INLINE V least_unit(const V (&group)[kGroup / kLanes]) {
#if HWY_TARGET == HWY_AVX2
  // Rows r and r + 4 are added first, with saturation, before a bias can be taken away. A level is
  // at most 127, so the sizes of a short sum may add up to 258. Each rounding can add a half.
  const V low = hn::Abs(hn::ConcatLowerLower(kF, group[1], group[0]));
  const V pairs = hn::Add(low, hn::Abs(hn::ConcatUpperUpper(kF, group[1], group[0])));
  const V fours = hn::Add(pairs, hn::Shuffle1032(pairs));
  const V unit = hn::Mul(hn::Add(fours, hn::SwapAdjacentBlocks(fours)), splat(1.0F / 254));
  return kSigned ? hn::Max(unit, hn::Mul(pairs, splat(1.0F / 127))) : unit;
#else
  V peak = hn::Abs(group[0]);
  for (const V& x : group) peak = hn::Max(peak, hn::Abs(x));
  return hn::Mul(peak, splat(kSigned || !kMixesSigns ? 1.0F / 127 : 1.0F / 255));
#endif
}

template <bool kSigned, int kRows>
SPANSTEP_INLINE void round_rows(const ChunkProduct& product, std::int64_t first, ByteRows& to) {
  const ConstFloatMatrix a = product.a.row_slice(first, kRows);
  V units[kRows];
  V totals[kRows];
  unrolled<kRows>([&](int n) SPANSTEP_LAMBDA { units[n] = totals[n] = splat(1e-37F); });
  for (std::int64_t r = 0; r < a.columns; r += kGroup) {
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      V group[kGroup / kLanes];
      unrolled<kGroup / kLanes>([&](int j)
                                    SPANSTEP_LAMBDA { group[j] = load(a[n] + r + j * kLanes); });
      units[n] = hn::Max(units[n], least_unit<kSigned>(group));
    });
  }
  max_across_lanes(units);
  V inverses[kRows];
  unrolled<kRows>([&](int n) SPANSTEP_LAMBDA { inverses[n] = hn::Div(splat(1), units[n]); });
  for (std::int64_t r = 0; r < padded(a.columns); r += kLanes) {
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      const V rounded = hn::MulAdd(load_as_quads(a[n], r), inverses[n], splat(kRounder));
      store_low_bytes(bits_of(rounded), to.quads[first + n] + r);
      totals[n] = hn::Add(totals[n], hn::Sub(rounded, splat(kRounder)));
    });
  }
  sum_across_lanes(totals);
  unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
    const V bias = hn::Mul(totals[n], splat(-KvLevels::kByteBias));
    to.biases[first + n] = hn::GetLane(hn::NearestInt(bias));
    // The total is NaN if a number is not finite, which Max may hide. The unit then is too.
    to.units[first + n] = hn::GetLane(units[n]) * product.levels.unit + 0 * hn::GetLane(bias);
  });
}

SPANSTEP_INLINE void find_group_biases([[maybe_unused]] const ConstFloatMatrix& a,
                                       [[maybe_unused]] ByteRows& to) {
#if HWY_TARGET == HWY_AVX2
  for (std::int64_t n = 0; n < a.rows; ++n) {
    for (std::int64_t r = 0; r < a.columns; r += 2 * kGroup) {
      __m256i sums = _mm256_maddubs_epi16(hn::Set(kU8, KvLevels::kByteBias).raw,
                                          hn::Load(kU8, to.quads[n] + r).raw);
      sums = _mm256_add_epi16(sums, hn::Shuffle1032(VI{sums}).raw);
      sums = _mm256_add_epi16(sums, hn::Shuffle2301(VI{sums}).raw);
      hn::Store(VI{_mm256_sub_epi16(hn::Zero(kI).raw, sums)}, kI, to.group_biases[n] + r / 4);
    }
  }
#endif
}

/// Adds the four products of two quads to `sum`. Where signs are mixed, `x` is the unsigned one.
/// Highway has these instructions only in targets for which every kernel would be compiled again.
template <bool kDot>
SPANSTEP_HOT inline void add_quad(VI& sum, VI x, VI y) {
  if constexpr (kDot) {
#if HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(x.raw), "x"(y.raw));
#elif HWY_ARCH_X86
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(x.raw), "v"(y.raw));
#elif defined(__ARM_FEATURE_DOTPROD)
    sum.raw = vdotq_s32(sum.raw, vreinterpretq_s8_s32(x.raw), vreinterpretq_s8_s32(y.raw));
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(x.raw), "w"(y.raw));
#endif
  } else {
#if HWY_ARCH_X86
    const hn::ScalableTag<std::int16_t> halves;
    const auto products_of_high_bytes = [&](auto left, auto right) SPANSTEP_HOT {
      VI unused = hn::Zero(kI);
      return hn::ReorderWidenMulAccumulate(kI, hn::BitCast(halves, hn::ShiftRight<8>(left)),
                                           hn::ShiftRight<8>(right), hn::Zero(kI), unused);
    };
    const auto left = hn::BitCast(hn::ScalableTag<std::uint16_t>(), x);
    const auto right = hn::BitCast(halves, y);
    sum = hn::Add(sum, products_of_high_bytes(left, right));
    sum = hn::Add(sum, products_of_high_bytes(hn::ShiftLeft<8>(left), hn::ShiftLeft<8>(right)));
#else
    const int8x16_t left = vreinterpretq_s8_s32(x.raw);
    const int8x16_t right = vreinterpretq_s8_s32(y.raw);
    const int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
    sum.raw = vpadalq_s16(sum.raw, vpaddq_s16(low, vmull_high_s8(left, right)));
    asm volatile("" : "+w"(sum.raw));  // Or GCC holds back the additions, and spills.
#endif
  }
}

/// Enough sums to hide the latency of their additions, and few enough to leave registers free.
constexpr int vectors_for(int rows) {
  const int vectors = (HWY_TARGET == HWY_AVX2 ? 8 : 16) / rows;
  return vectors >= 4 ? 4 : vectors >= 2 ? 2 : 1;
}

/// The sums of `kRows` rows of the product, for so many vectors of columns, in registers.
template <bool kDot, bool kSigned, int kRows>
struct ByteTile {
  static constexpr int kVectors = vectors_for(kRows);
  static constexpr bool kIsBiased = kSigned && kMixesSigns;
  static constexpr bool kIsShort = kHasShortSums && !kDot;

  /// Adds a group's products. `levels_of(j, quad)` gives a quad of vector j's levels, and `quads`
  /// is the group in the first row of a `ByteRows`.
  template <class LevelsOf>
  SPANSTEP_HOT void add_group(LevelsOf levels_of, const std::uint8_t* quads) {
    const auto quad_of = [&](int n, int quad)
                             SPANSTEP_HOT { return quad_at(quads + n * kChunkDepth + 4 * quad); };
    if constexpr (!kIsShort) {
      unrolled<4>([&](int quad) SPANSTEP_HOT {
        VI levels[kVectors];
        unrolled<kVectors>([&](int j) SPANSTEP_HOT { levels[j] = levels_of(j, quad); });
        unrolled<kRows * kVectors>([&](int i) SPANSTEP_HOT {
          const VI factor = quad_of(i / kVectors, quad);
          kIsBiased ? add_quad<kDot>(sums[i], levels[i % kVectors], factor)
                    : add_quad<kDot>(sums[i], factor, levels[i % kVectors]);
        });
      });
      return;
    }
#if HWY_TARGET == HWY_AVX2
    unrolled<kVectors>([&](int j) SPANSTEP_HOT {
      const VI levels[] = {levels_of(j, 0), levels_of(j, 1), levels_of(j, 2), levels_of(j, 3)};
      unrolled<kRows>([&](int n) SPANSTEP_HOT {
        const std::uint8_t* bias = quads + n * kChunkDepth + offsetof(ByteRows, group_biases);
        __m256i halves = (kIsBiased ? quad_at(bias) : hn::Zero(kI)).raw;
        unrolled<4>([&](int quad) SPANSTEP_HOT {
          const __m256i x = (kIsBiased ? levels[quad] : quad_of(n, quad)).raw;
          const __m256i y = (kIsBiased ? quad_of(n, quad) : levels[quad]).raw;
          halves = _mm256_add_epi16(halves, _mm256_maddubs_epi16(x, y));
        });
        // Left to GCC, the additions wait until all products are there, which spills those.
        asm volatile("vpaddd %1, %0, %0"
                     : "+x"(sums[n * kVectors + j].raw)
                     : "x"(_mm256_madd_epi16(halves, _mm256_set1_epi16(1))));
      });
    });
#endif
  }

  VI sums[kRows * kVectors];
};

/// `kRows` rows of the product, from row `first` on. `words` has the codes in nibbles.
template <bool kDot, bool kSigned, int kRows>
[[gnu::noinline]] void multiply_rows(const ChunkProduct& product, const ByteRows& a,
                                     std::int64_t first,
                                     const StridedRows<const std::uint32_t>& words,
                                     const FloatMatrix& out) {
  using Tile = ByteTile<kDot, kSigned, kRows>;
  constexpr int kVectors = Tile::kVectors;
  const auto table = hn::Sub(hn::LoadDup128(kU8, product.levels.biased_multiples),
                             hn::Set(kU8, Tile::kIsBiased ? 0 : KvLevels::kByteBias));
  const std::uint32_t* upcoming = first == 0 ? product.upcoming : nullptr;
  for (std::int64_t column = 0; column < words.columns; column += kVectors * kLanes) {
    // Past the codes' last column or row, it reads that one again.
    const std::int64_t last_vector = (words.columns - column - 1) & -kLanes;
    Tile tile;
    unrolled<kRows * kVectors>([&](int i) SPANSTEP_HOT {
      tile.sums[i] =
          hn::Set(kI, Tile::kIsBiased && !Tile::kIsShort ? a.biases[first + i / kVectors] : 0);
    });
    const std::uint8_t* quads = a.quads[first];
    const std::uint32_t* row = words.data + column;
    for (std::int64_t left = words.rows; left > 0; left -= 2, quads += kGroup) {
      const std::uint32_t* const rows[2] = {row, left > 1 ? row + words.stride : row};
      row = rows[1] + words.stride;
      if (upcoming != nullptr) {
        unrolled<kVectors * kLanes / 8>([&](int line)
                                            SPANSTEP_HOT { prefetch(upcoming + 16 * line); });
        upcoming += 2 * kLanes * kVectors;
      }
      const auto levels_of = [&](int j, int quad) SPANSTEP_HOT {
        const VU both =
            hn::LoadU(kU, rows[quad / 2] + (j == 0 ? 0 : least(j * kLanes, last_vector)));
        const VU codes = hn::And(quad % 2 == 0 ? both : hn::ShiftRight<4>(both), word(0x0F0F0F0F));
        return hn::BitCast(kI, hn::TableLookupBytes(table, hn::BitCast(kU8, codes)));
      };
      tile.add_group(levels_of, quads);
    }
    const std::int64_t stride = out.stride;
    const auto write = [&](bool adds, std::int64_t last) SPANSTEP_HOT {
      float* at = out[first] + column;
      unrolled<kRows>([&](int n) SPANSTEP_HOT {
        const V unit = splat(a.units[first + n]);
        unrolled<kVectors>([&](int j) SPANSTEP_HOT {
          if (j * kLanes > last) return;
          const V sum = hn::Mul(hn::ConvertTo(kF, tile.sums[n * kVectors + j]), unit);
          store(adds ? hn::Add(sum, load(at + j * kLanes)) : sum, at + j * kLanes);
        });
        at += stride;
      });
    };
    const bool is_usual =
        product.output == Output::replace && last_vector >= (kVectors - 1) * kLanes;
    is_usual ? write(false, kVectors * kLanes) : write(product.output == Output::add, last_vector);
  }
}

template <bool kDot, bool kSigned>
SPANSTEP_INLINE void multiply_nibbles(const ChunkProduct& product, const ByteRows& a,
                                      const StridedRows<const std::uint32_t>& words,
                                      const FloatMatrix& out) {
  const std::int64_t eights = out.rows / 8 * 8;
  for (std::int64_t first = 0; first < eights; first += 8)
    multiply_rows<kDot, kSigned, 8>(product, a, first, words, out);
  in_fours(out.rows - eights, [&]<int kRows>(std::int64_t first) SPANSTEP_LAMBDA {
    multiply_rows<kDot, kSigned, kRows>(product, a, eights + first, words, out);
  });
}

/// Writes narrower codes as codes of 4 bits.
template <int kBits>
void widen_codes(const Codes& codes, StridedRows<std::uint32_t> to) {
  for (std::int64_t i = 0; i < codes.words.columns; i += kLanes) {
    VU nibbles = word(0);
    for_each_pair<kBits>(
        codes.columns(i, kLanes), [&](std::int64_t first, int pair, VU two) SPANSTEP_LAMBDA {
          nibbles = pair % 4 == 0 ? two : hn::Or(nibbles, hn::ShiftLeftSame(two, pair % 4 * 4));
          hn::Store(nibbles, kU, to[first / 4 + pair / 4] + i);
        });
  }
}

template <bool kDot, bool kSigned>
void round_and_multiply(const ChunkProduct& product) {
  ByteRows a;
  in_fours(product.a.rows, [&]<int kRows>(std::int64_t first)
                               SPANSTEP_LAMBDA { round_rows<kSigned, kRows>(product, first, a); });
  if (kSigned && !kDot) find_group_biases(product.a, a);
  const Codes& chunk = product.chunk;
  if (chunk.bits == 4) return multiply_nibbles<kDot, kSigned>(product, a, chunk.words, product.out);

  constexpr decltype(&widen_codes<1>) kByBits[] = {widen_codes<1>, widen_codes<2>, widen_codes<3>};
  constexpr std::int64_t kColumns = 128;
  alignas(64) std::uint32_t memory[kChunkDepth / 8 * kColumns];
  for (std::int64_t i = 0; i < chunk.words.columns; i += kColumns) {
    const Codes part = chunk.columns(i, kColumns);
    const StridedRows<std::uint32_t> words = {memory, (part.depth + 7) / 8, part.words.columns,
                                              kColumns};
    kByBits[chunk.bits - 1](part, words);
    multiply_nibbles<kDot, kSigned>(product, a, words, product.out.column_slice(i, words.columns));
  }
}

}  // namespace

template <bool kDot>
void multiply_bytes(const ChunkProduct& product) {
  SPANSTEP_ASSERT(product.chunk.bits <= 4 && product.levels.unit > 0);
#if defined(SPANSTEP_LEAST_LANES)
  constexpr bool kUsesDot = kDot;
#else
  constexpr bool kUsesDot = false;
#endif
  product.a_is_signed || !kMixesSigns ? round_and_multiply<kUsesDot, true>(product)
                                      : round_and_multiply<kUsesDot, !kMixesSigns>(product);
}

template void multiply_bytes<false>(const ChunkProduct&);
template void multiply_bytes<true>(const ChunkProduct&);

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache

#endif
