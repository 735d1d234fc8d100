// The arithmetic of the KV cache. Float arrays are padded to multiples of `kPad` in their last
// axis, and matrices may be read for `kOverreach` bytes past their end.
#pragma once

#include <cstdint>

#include "lut/lut_kernels.h"
#include "lut/page_kernels.h"
#include "simd/dispatch.h"
#include "spanstep/dtype.h"

namespace spanstep::internal::kernels {

inline constexpr std::int64_t kOverreach = 4 * kPad;

/// `score` and `mix` take at most this many rows, whose scores then stay in L1.
inline constexpr std::int64_t kBatchRows = 32;

/// What the codes stand for, in ascending order. The encoder takes them to be symmetric.
struct KvLevels {
  static constexpr std::int16_t kByteZero = 127;

  int bits = 0;
  /// Unless this is 0, level i is a whole multiple of it, near t (2 + bend t^4) at
  /// t = (2i + 1) / 2^bits - 1. The next two give that multiple in a few operations.
  float unit = 0;
  std::uint8_t bytes[16] = {};  ///< Up to 4 bits: it plus `kByteZero`, which is 0 for level 0.
  std::int16_t slope = 0;       ///< Above 4 bits: see `curve_multiple` in levels.cpp.
  float bend = 0;
  float table[kMaxLevels] = {};
  /// For each level of the upper half, the point halfway to the one below it.
  float edges[kMaxLevels / 2] = {};
};

/// [depth, length] numbers.
struct KvMatrix {
  const void* data = nullptr;
  std::int64_t stride = 0;
  std::int64_t depth = 0;
  std::int64_t length = 0;
  DType dtype = DType::f32;
};

/// The token of a page that is kept in 16 bits.
struct Outstanding {
  static constexpr std::uint16_t kPresent = 1;
  static constexpr std::uint16_t kF16 = 2;       ///< Or else bf16.
  static constexpr std::uint16_t kCentered = 4;  ///< The means are to be added.

  std::uint16_t token = 0;
  std::uint16_t form = 0;
};

/// One head's keys, or its values, in a closed page:
///
///   x[t] = channel_scales * unrotate(|token_scales[t]| * levels[codes[t]]) + means,
///
/// where a token whose scale has the sign bit goes without the means.
struct KvLane {
  bool is_keys;  ///< Keys are [dim, tokens] and values [tokens, dim]: the depth is summed over.
  std::int64_t tokens;
  std::int64_t dim;
  const KvLevels* levels;
  /// [words, length]. A column's even codes fill the low halves of its words from the lowest bit
  /// on, and its odd codes the high halves. So a vector of words holds pairs of rows.
  std::uint32_t* codes;
  Outstanding* outstanding;
  std::uint16_t* token_scales;  ///< bf16
  std::uint16_t* means;         ///< bf16
  std::uint16_t* outstanding_numbers;
  std::int8_t* channel_scales;  ///< 4 log2(scale)
  const KvLane* next;           ///< Null, or one to prefetch while this is scored or mixed.
};

/// A lane's statistics as floats, with zeros for padding.
struct LaneFloats {
  float* means;
  float* channel_scales;
  float* outstanding;
  float* token_scales;
  float* centered;  ///< 1 for a token that gets the means, else 0.
};

/// Rows of floats.
struct KvRows {
  float* data = nullptr;
  std::int64_t stride = 0;
  std::int64_t count = 0;
};

/// One query's softmax so far.
struct Softmax {
  float top;    ///< The greatest score.
  float total;  ///< Of exp(score - top).
};

/// The cost of a token's error e is the sum over i of weights[i] * (carry e)[i]^2.
struct Feedback {
  float* carry = nullptr;  ///< [dim, padded dim], lower triangular with a diagonal of ones.
  float* weights = nullptr;
};

/// How many scales `round_tokens` tries at a time.
inline constexpr int kTrials = 4;

struct RoundingScratch {
  float* shaped;   ///< [dim, width]
  float* errors;   ///< [dim, kTrials * kPad]
  float* codes;    ///< The same.
  float* carried;  ///< [kPad, kTrials * kPad]
};

struct KvKernels {
  /// out[n][i] = the sum over r of weights[n][r] * matrix[r][i], from r = 0 on, which starts from
  /// what `out` holds if `add`.
  void (*multiply)(const Factors& weights, const KvMatrix& matrix, const KvRows& out, bool add);
  /// Multiplies each row by a fixed orthogonal matrix, or by its inverse. The last row needs `kPad`
  /// floats after it.
  void (*rotate_rows)(const KvRows& rows, std::int64_t dim, bool inverse);
  /// The same for each column.
  void (*rotate_columns)(const KvRows& rows, bool inverse);

  /// Adds q to `sums` and q q' to the lower triangle at `products`, for each row q in turn. Row i
  /// of the triangle has i + 1 floats and its padding.
  void (*add_moments)(const KvRows& rows, std::int64_t dim, float* products, float* sums);

  /// Reads what the next three need.
  void (*unpack)(const KvLane& lane, const LaneFloats& floats);
  /// Gives the numbers in the shape of the codes.
  void (*decode)(const KvLane& lane, const LaneFloats& floats, const KvRows& out);
  /// scores = queries . keys. `turned` is scratch like `queries`, whose padding is zero.
  void (*score)(const KvLane& keys, const LaneFloats& floats, const KvRows& queries, float* turned,
                const KvRows& scores);
  /// sums += weights . values. `mixed` is scratch like `sums`, and the weights are lost.
  void (*mix)(const KvLane& values, const LaneFloats& floats, const KvRows& weights, float* mixed,
              const KvRows& sums);
  /// Turns scores [begin, end), capped unless `cap` is 0, into weights, and the others of `count`
  /// into zeros. Rescales the `dim` sums for a new top. An overflow leaves a total of NaN.
  void (*soften)(float* scores, std::int64_t count, std::int64_t begin, std::int64_t end, float cap,
                 Softmax& softmax, float* sums, std::int64_t dim);

  /// Rounds to what `dtype` holds.
  void (*narrow)(const KvRows& rows, DType dtype);
  /// Each row's mean and deviation, over the columns whose weight is 1. The others' is 0.
  void (*row_spreads)(const KvRows& rows, const float* weights, float* means, float* deviations);
  /// out[t] = the RMS over c of (rows[c][t] - offsets[c]) * factors[c]. Either may be null.
  void (*column_rms)(const KvRows& rows, const float* offsets, const float* factors, float* out);
  /// rows[c][t] = (rows[c][t] - means[c] * centered[t]) * factors[c]
  void (*center)(const KvRows& rows, const float* means, const float* centered,
                 const float* factors);
  /// Takes the matrix W of the cost e' W e in `carry`, and factors it in place. No weight gets
  /// below `least_weight`.
  void (*factor)(const Feedback& feedback, std::int64_t dim, float least_weight);
  /// Gives each column the codes and the scale that cost least among several. `scales` comes in as
  /// the columns' RMS, `codes` has the shape of `rows`, and `rows` is lost.
  void (*round_tokens)(const KvRows& rows, const KvLevels& levels, const Feedback& feedback,
                       const RoundingScratch& scratch, std::uint8_t* codes, float* scales);
  /// Fills a lane's codes from [dim, stride] bytes, whose rows are padded.
  void (*pack)(const std::uint8_t* codes, std::int64_t stride, const KvLane& lane);
};

SPANSTEP_DISPATCH(KvKernels, kv_kernels)

}  // namespace spanstep::internal::kernels
