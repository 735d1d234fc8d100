// Reading packed codes, for the kernels that multiply with them. `PackedHead` has their layout.
#pragma once

#include "kv/kernel_parts.h"

#define SPANSTEP_HAS_BYTE_PRODUCTS \
  ((HWY_ARCH_X86 || HWY_ARCH_ARM_A64) && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {

/// Products take the rows of codes in chunks of this many, which start on a word at every width. A
/// row is a channel of the keys, or a token of the values.
constexpr std::int64_t kChunkDepth = 128;

/// Some rows and columns of a head's codes.
struct Codes {
  /// `count` rows from row `first` on, which is a multiple of `kChunkDepth`.
  SPANSTEP_INLINE Codes(const PackedHead& head, std::int64_t first, std::int64_t count)
      : words{head.words[first / 32 * head.levels->bits],
              ((count + 1) / 2 * head.levels->bits + 15) / 16, head.words.columns,
              head.words.stride},
        bits(head.levels->bits),
        depth(count) {}
  SPANSTEP_INLINE explicit Codes(const PackedHead& head) : Codes(head, 0, head.depth()) {}

  /// At most `count` columns.
  [[nodiscard]] SPANSTEP_INLINE Codes columns(std::int64_t first, std::int64_t count) const {
    Codes part = *this;
    part.words = words.column_slice(first, least(count, words.columns - first));
    return part;
  }

  StridedRows<const std::uint32_t> words;
  int bits;
  std::int64_t depth;  ///< The rows of codes that the words hold.
};

/// Bits [from, to) of both halves of a word.
SPANSTEP_INLINE VU both_halves(int from, int to) {
  return word(((1U << to) - (1U << from)) * 0x10001U);
}

/// For the first vector of columns: each lane gets its column's code 2 * `pair` in its low half,
/// and the next code in its high half. A code may straddle two words.
SPANSTEP_INLINE VU code_pair(StridedRows<const std::uint32_t> words, int bits, int pair) {
  const int row = pair * bits / 16;
  const int shift = pair * bits % 16;
  const int low_bits = least(bits, 16 - shift);
  const VU low =
      hn::And(hn::ShiftRightSame(hn::LoadU(kU, words[row]), shift), both_halves(0, low_bits));
  if (low_bits == bits) return low;
  const VU high = hn::ShiftLeftSame(hn::LoadU(kU, words[row + 1]), low_bits);
  return hn::Or(low, hn::And(high, both_halves(low_bits, bits)));
}

/// Calls `body(first, pair, codes)` with the `code_pair` of each pair of rows in turn. Its number
/// is `first + pair`, where `first` is a multiple of 16.
template <int kBits, class Body>
SPANSTEP_INLINE void for_each_pair(const Codes& codes, Body body) {
  StridedRows<const std::uint32_t> words = codes.words;
  const std::int64_t pairs = (codes.depth + 1) / 2;
  std::int64_t first = 0;
  const auto visit = [&](int pair)
                         SPANSTEP_LAMBDA { body(first, pair, code_pair(words, kBits, pair)); };
  // Sixteen pairs are `kBits` whole words, so their shifts and masks are constants.
  for (; first + 16 <= pairs; first += 16, words.data = words[kBits]) unrolled<16>(visit);
  for (int pair = 0; first + pair < pairs; ++pair) visit(pair);
}

/// out = a levels[chunk], or out += that, for at most `kTileQueries` rows of a.
struct ChunkProduct {
  ConstFloatMatrix a;
  Codes chunk;
  const KvLevels& levels;
  bool a_is_signed;  ///< Queries are, and weights are not.
  /// As many words from here on as the chunk has are prefetched meanwhile.
  const std::uint32_t* upcoming;
  FloatMatrix out;
  Output output;
};

/// For codes of up to 4 bits. `kDot` needs a CPU that `has_dot_product`, and gives the same bits.
template <bool kDot>
void multiply_bytes(const ChunkProduct& product);

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
