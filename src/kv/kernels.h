// The arithmetic of the KV cache. Rows of floats are padded to multiples of `kPad`.
#pragma once

#include "kv/packed_head.h"
#include "simd/dispatch.h"
#include "spanstep/dtype.h"

namespace spanstep::internal::kernels {

/// Kernels load whole vectors, and so may read this far past the end of a page.
inline constexpr std::int64_t kOverreadBytes = 4 * kPad;

/// Attention takes at most this many queries through a page at once, so their scores stay in L1.
inline constexpr std::int64_t kTileQueries = 32;

/// One query's online softmax over the tokens so far: flash attention's m and l.
struct SoftmaxState {
  float max;  ///< The greatest score.
  float sum;  ///< Of exp(score - max).
  /// A page is faint if its tokens' mean weight, counted as in `sum`, is at most this.
  float faint_weight;
};

/// The columns [first, end) of a row of scores.
struct Columns {
  std::int64_t first;
  std::int64_t end;
};

/// At most `kTileQueries` queries on their way through one run of tokens, a row for each.
struct QueryTile {
  ConstFloatMatrix queries;  ///< Their padding is zero.
  FloatMatrix scores;        ///< S = Q K', and then the weights P.
  const Columns* seen;       ///< Null if every query sees every token.
  SoftmaxState* softmax;
  FloatMatrix outputs;  ///< O
  float* excess;        ///< By how much the run's weight is too large for it to be faint.
  float* scratch;       ///< As large as `queries` and as `outputs`, and `kPad` floats more.
};

/// `add_moments` takes at most this many queries.
inline constexpr int kMomentQueries = 4;

/// GPTQ's Hessian H, under which a key's rounding error e costs e' H e. It is factored as
/// H = L' diag(D) L, where L is lower triangular with a diagonal of ones.
struct Hessian {
  /// Without one, every error costs the same and numbers round to the nearest level.
  [[nodiscard, gnu::always_inline]] bool exists() const { return lower.data != nullptr; }

  FloatMatrix lower = {};     ///< L, which is [dim, dim].
  float* diagonal = nullptr;  ///< D.
};

/// How many scales `round_tokens` tries at a time.
inline constexpr int kTrials = 4;

struct RoundingScratch {
  float* lower_x;      ///< [dim, width]: the product L x.
  float* errors;       ///< [dim, kTrials * kPad]
  float* codes;        ///< [dim, kTrials * kPad]
  float* corrections;  ///< [kPad, kTrials * kPad]
};

struct KvKernels {
  // Attention, in attention_kernels.cpp.

  /// Converts what the next three kernels need of a head to floats, once for all queries.
  void (*unpack_scales)(const PackedHead& head, const HeadScales& scales);
  /// Writes the head's tokens as floats, in the shape of its codes.
  void (*dequantize)(const PackedHead& head, const HeadScales& scales, FloatMatrix out);
  /// S = Q K'
  void (*score_keys)(const PackedHead& keys, const HeadScales& scales, const QueryTile& tile);
  /// One step of the online softmax. It caps the scores unless `cap` is 0, masks those that are not
  /// seen, and replaces each by its weight exp(score - max). Where the maximum rises, it scales
  /// down the state and O to match. It leaves a sum of NaN if the highest score has overflowed.
  void (*online_softmax)(const QueryTile& tile, float cap);
  /// O += P V, which overwrites P. For a query to which the page is faint, apart from its outlier,
  /// the values' codes count as zeros.
  void (*add_values)(const PackedHead& values, const HeadScales& scales, const QueryTile& tile);

  // Products of plain numbers, in product_kernels.cpp.

  /// out = a b, or out += a b, where b holds numbers of `dtype`. See `small_product`.
  void (*multiply)(ConstFloatMatrix a, StridedRows<const void> b, DType dtype, FloatMatrix out,
                   Output output);
  /// For each query q in turn, adds q to `sums` and q q' to the lower triangle at `products`. Row i
  /// of the triangle has i + 1 floats and its padding.
  void (*add_moments)(ConstFloatMatrix queries, float* products, float* sums);

  // The Hadamard rotation R, in rotation_kernels.cpp.

  /// Replaces each row x by R x. The last row needs `kPad` floats after it.
  void (*rotate_rows)(FloatMatrix x);
  /// Replaces each column x by R x. The rows are contiguous.
  void (*rotate_columns)(FloatMatrix x);

  // Closing a page, in encoder_kernels.cpp. `x` is [dim, width]: a column for each token, and
  // columns of zeros up to a multiple of `kPad`. Its rows are contiguous.

  /// Rounds to what `dtype` holds.
  void (*round_to_dtype)(FloatMatrix x, DType dtype);
  /// Each channel's mean and standard deviation, over the tokens whose `mask` is 1 and not 0.
  void (*channel_statistics)(ConstFloatMatrix x, const float* mask, float* means,
                             float* deviations);
  /// out[t] = the RMS over c of (x[c][t] - offsets[c]) * factors[c]. Either may be null.
  void (*token_rms)(ConstFloatMatrix x, const float* offsets, const float* factors, float* out);
  /// x[c][t] = (x[c][t] - means[c] * centered[t]) * factors[c]
  void (*normalize_channels)(FloatMatrix x, const float* means, const float* centered,
                             const float* factors);
  /// Takes H itself in `hessian.lower`, and factors it in place. No entry of D gets below `floor`.
  void (*factor_hessian)(Hessian hessian, float floor);
  /// Rounds each token under several scales, and keeps the codes and the scale that cost least.
  /// `scales` comes in as the tokens' RMS, `codes` has the shape of `x`, and `x` is overwritten.
  void (*round_tokens)(FloatMatrix x, const KvLevels& levels, Hessian hessian,
                       const RoundingScratch& scratch, StridedRows<std::uint8_t> codes,
                       float* scales);

  // In code_kernels.cpp.

  /// Fills a head's words from [dim, tokens] codes, whose rows are padded.
  void (*pack)(StridedRows<const std::uint8_t> codes, const PackedHead& head);
};

SPANSTEP_DISPATCH(KvKernels, kv_kernels)

}  // namespace spanstep::internal::kernels
