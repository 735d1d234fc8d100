// What the kernels see of a closed page. docs/kv-cache.md specifies its bytes.
#pragma once

#include <cstdint>

#include "simd/strided_rows.h"

namespace spanstep::internal::kernels {

/// The numbers that the codes stand for, in ascending order. The encoder takes them to be
/// symmetric.
struct KvLevels {
  static constexpr int kMost = 256;
  static constexpr std::int16_t kByteBias = 127;

  int bits = 0;
  float table[kMost] = {};
  /// For each level of the upper half, the point halfway to the one below it.
  float edges[kMost / 2] = {};

  /// Level i is near t (2 + bend t^4), at t = (2i + 1) / 2^bits - 1.
  float bend = 0;
  /// Each level is a whole multiple of this, so that products can run in integers. It is 0 for a
  /// table that has no such unit, as those of format version 1 have not.
  float unit = 0;
  /// Up to 4 bits, a byte shuffle finds a code's multiple: this table holds each multiple plus
  /// `kByteBias`. The lowest multiple is -`kByteBias`, so entry 0 is 0.
  std::uint8_t biased_multiples[16] = {};
  /// Above 4 bits, a polynomial gives the multiple: see `curve_multiple` in levels.cpp.
  std::int16_t slope = 0;
};

/// Names the one token of a head that a page keeps in 16 bits: the likeliest attention sink.
struct Outlier {
  static constexpr std::uint16_t kPresent = 1;
  static constexpr std::uint16_t kF16 = 2;       ///< Its numbers are f16, and not bf16.
  static constexpr std::uint16_t kCentered = 4;  ///< The means are to be added to its numbers.

  std::uint16_t token = 0;
  std::uint16_t flags = 0;
};

/// One head's keys, or its values, in a closed page. Each token t but the outlier stands for
///
///   x[t] = channel_scales * R' (token_scales[t] * levels[codes[t]]) + centered[t] * means,
///
/// where R is the Hadamard rotation, and `centered[t]` is 1, or 0 for a token that is nearer to
/// zero than to the means.
struct PackedHead {
  /// The codes form a matrix whose rows attention sums over: keys are [dim, tokens], for Q K', and
  /// values are [tokens, dim], for P V. This is its number of rows.
  [[nodiscard, gnu::always_inline]] std::int64_t depth() const { return is_keys ? dim : tokens; }

  bool is_keys;
  std::int64_t tokens;
  std::int64_t dim;
  const KvLevels* levels;
  /// Each column holds that column of the codes. Its even codes fill the low halves of its words
  /// from the lowest bit on, and its odd codes the high halves. So a shift and a mask turn a vector
  /// of words into two rows of codes, interleaved as 16-bit integers.
  StridedRows<std::uint32_t> words;
  Outlier* outlier;
  std::uint16_t* token_scales;  ///< In bf16, with the sign bit set where `centered[t]` is 0.
  std::uint16_t* means;         ///< In bf16.
  std::uint16_t* outlier_numbers;
  std::int8_t* channel_scales;  ///< As 4 log2(scale).
  /// The `words` of a head of the same shape, to prefetch during a product. It may be this one.
  const std::uint32_t* next;
  bool has_dot_product;  ///< Of the CPU: see exec/cpu.h.
};

/// All of a `PackedHead` but its codes, as floats with zeros for padding.
struct HeadScales {
  float* means;
  float* channel_scales;
  float* outlier;       ///< The outlier token itself.
  float* token_scales;  ///< 0 for the outlier, whose codes so drop out of every product.
  float* centered;      ///< 0 for the outlier too.
};

}  // namespace spanstep::internal::kernels
