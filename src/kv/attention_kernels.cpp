// Attention on a closed page, with no token dequantized. The queries are carried into the page's
// rotated space, where they meet the codes, and the weighted values are carried back out of it.
// `PackedHead` defines the names in the formulas.
#include "kv/kernel_parts.h"

// After simd.h, which configures Highway.
#include <hwy/contrib/math/math-inl.h>

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace cache {
namespace {

/// The outlier's index, or -1 if the head has none.
SPANSTEP_INLINE std::int64_t outlier_of(const PackedHead& head) {
  return (head.outlier->flags & Outlier::kPresent) != 0 ? head.outlier->token : -1;
}

/// Prefetches all of the next head but its codes, which `multiply_codes` prefetches.
SPANSTEP_INLINE void prefetch_scales(const PackedHead& head) {
  const auto* start =
      reinterpret_cast<const std::int8_t*>(head.next + head.words.rows * head.words.stride);
  const std::int64_t bytes =
      head.channel_scales + head.dim - reinterpret_cast<const std::int8_t*>(head.outlier);
  for (std::int64_t i = 0; i < bytes + 63; i += 64) prefetch(start + i);
}

/// 2^(code / 4)
SPANSTEP_INLINE V quarter_powers(VI code) {
  alignas(64) static constexpr float kQuarters[kPad] = {1, 1.18920712F, 1.41421356F, 1.68179283F};
  const V quarter = look_up(table_size(4), kQuarters, hn::And(code, hn::Set(kI, 3)));
  return from_bits(
      hn::Add(bits_of(quarter), hn::BitCast(kU, hn::ShiftLeft<23>(hn::ShiftRight<2>(code)))));
}

void unpack_scales(const PackedHead& head, const HeadScales& out) {
  // Copies, which the stores below cannot alias.
  const auto [means, channel_scales, outlier, token_scales, centered] = out;
  const std::int64_t dim = head.dim;
  const std::int64_t tokens = head.tokens;
  const std::uint16_t* const stored = head.token_scales;
  const std::uint16_t flags = head.outlier->flags;
  const DType outlier_type = (flags & Outlier::kF16) != 0 ? DType::f16 : DType::bf16;
  for (std::int64_t c = 0; c < dim; c += kLanes) {
    const std::int64_t live = least(kLanes, dim - c);
    const V mean = first_lanes(load_bf16(head.means + c), live);
    const V token = first_lanes(load_as(outlier_type, head.outlier_numbers + c), live);
    const auto codes = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), head.channel_scales + c);
    store(mean, means + c);
    store((flags & Outlier::kCentered) != 0 ? hn::Add(token, mean) : token, outlier + c);
    store(first_lanes(quarter_powers(hn::PromoteTo(kI, codes)), live), channel_scales + c);
  }
  const VI without_codes = hn::Set(kI, static_cast<std::int32_t>(outlier_of(head)));
  const VI last = hn::Set(kI, static_cast<std::int32_t>(tokens - 1));
  VI token = hn::Iota(kI, 0);
  for (std::int64_t t = 0; t < tokens; t += kLanes, token = hn::Add(token, hn::Set(kI, kLanes))) {
    const auto is_zero =
        hn::RebindMask(kF, hn::Or(hn::Gt(token, last), hn::Eq(token, without_codes)));
    const V scale = hn::IfThenElse(is_zero, splat(-0.0F), load_bf16(stored + t));
    store(hn::Abs(scale), token_scales + t);
    const VI is_negative = hn::BroadcastSignBit(hn::BitCast(kI, scale));
    store(hn::AndNot(hn::BitCast(kF, is_negative), splat(1)), centered + t);
  }
}

void dequantize(const PackedHead& head, const HeadScales& scales, FloatMatrix out) {
  SPANSTEP_ASSERT(outlier_of(head) < head.tokens);
  look_up_levels(head, out);
  head.is_keys ? unrotate_columns(out) : unrotate_rows(out);
  for (std::int64_t r = 0; r < out.rows; ++r) {
    for (std::int64_t i = 0; i < out.columns; i += kLanes) {
      // A vector holds several tokens of one channel of the keys, or the reverse for the values.
      const auto of_token = [&](const float* numbers) SPANSTEP_LAMBDA {
        return head.is_keys ? load(numbers + i) : splat(numbers[r]);
      };
      const auto of_channel = [&](const float* numbers) SPANSTEP_LAMBDA {
        return head.is_keys ? splat(numbers[r]) : load(numbers + i);
      };
      const V scaled = hn::Mul(load(out[r] + i), of_token(scales.token_scales));
      const V mean = hn::Mul(of_channel(scales.means), of_token(scales.centered));
      store(hn::MulAdd(scaled, of_channel(scales.channel_scales), mean), out[r] + i);
    }
  }
  const std::int64_t outlier = outlier_of(head);
  for (std::int64_t c = 0; outlier >= 0 && c < head.dim; ++c)
    (head.is_keys ? out[c][outlier] : out[outlier][c]) = scales.outlier[c];
}

/// Sets a row's padding to zero, from its last whole vector on.
SPANSTEP_INLINE void clear_padding(float* row, std::int64_t count) {
  for (std::int64_t i = count / kLanes * kLanes; i < padded(count); i += kLanes)
    store(first_lanes(load(row + i), most<std::int64_t>(count - i, 0)), row + i);
}

// dot(q, k[t]) = token_scales[t] * dot(R(channel_scales * q), levels[codes[t]])
//                + centered[t] * dot(q, means)
// The outlier's score is dot(q, outlier).
void score_keys(const PackedHead& keys, const HeadScales& key_scales, const QueryTile& tile) {
  // Copies, which the stores below cannot alias.
  const HeadScales scales = key_scales;
  const ConstFloatMatrix queries = tile.queries;
  const FloatMatrix scores = tile.scores;
  SPANSTEP_ASSERT(queries.columns == keys.dim && scores.columns == keys.tokens);
  const FloatMatrix rotated = {tile.scratch, queries.rows, queries.columns, queries.stride};
  float dots[kTileQueries][2];  // With the means, and with the outlier.
  in_fours(queries.rows, [&]<int kRows>(std::int64_t first) SPANSTEP_LAMBDA {
    V with_means[kRows];
    V with_outlier[kRows];
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA { with_means[n] = with_outlier[n] = splat(0); });
    for (std::int64_t c = 0; c < queries.columns; c += kLanes) {
      const V mean = load(scales.means + c);
      const V outlier = load(scales.outlier + c);
      const V scale = load(scales.channel_scales + c);
      unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
        const V query = load(queries[first + n] + c);
        with_means[n] = hn::MulAdd(query, mean, with_means[n]);
        with_outlier[n] = hn::MulAdd(query, outlier, with_outlier[n]);
        store(hn::Mul(query, scale), rotated[first + n] + c);
      });
    }
    sum_across_lanes(with_means);
    sum_across_lanes(with_outlier);
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      dots[first + n][0] = hn::GetLane(with_means[n]);
      dots[first + n][1] = hn::GetLane(with_outlier[n]);
      clear_padding(rotated[first + n], rotated.columns);
    });
  });
  prefetch_scales(keys);
  rotate_rows(rotated);
  multiply_codes(rotated, keys, scores);

  const VI outlier = hn::Set(kI, static_cast<std::int32_t>(outlier_of(keys)));
  in_fours(scores.rows, [&]<int kRows>(std::int64_t first) SPANSTEP_LAMBDA {
    V with_means[kRows];
    V with_outlier[kRows];
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      with_means[n] = splat(dots[first + n][0]);
      with_outlier[n] = splat(dots[first + n][1]);
    });
    VI token = hn::Iota(kI, 0);
    for (std::int64_t t = 0; t < scores.columns; t += kLanes) {
      const V scale = load(scales.token_scales + t);
      const V centered = load(scales.centered + t);
      const auto is_outlier = hn::RebindMask(kF, hn::Eq(token, outlier));
      token = hn::Add(token, hn::Set(kI, kLanes));
      unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
        float* at = scores[first + n] + t;
        const V score = hn::MulAdd(load(at), scale, hn::Mul(with_means[n], centered));
        store(hn::IfThenElse(is_outlier, with_outlier[n], score), at);
      });
    }
  });
}

// With sums over the tokens t, and weights p:
//
//   sum p[t] v[t] = channel_scales * R' (sum p[t] token_scales[t] levels[codes[t]])
//                   + (sum p[t] centered[t]) * means + p[outlier] * outlier
//
// A faint page adds only the second line.
void add_values(const PackedHead& values, const HeadScales& value_scales, const QueryTile& tile) {
  // Copies, which the stores below cannot alias.
  const HeadScales scales = value_scales;
  const FloatMatrix weights = tile.scores;
  const FloatMatrix outputs = tile.outputs;
  SPANSTEP_ASSERT(outputs.columns == values.dim && weights.columns == values.tokens);
  prefetch_scales(values);
  const std::int64_t outlier = outlier_of(values);
  std::int64_t needy[kTileQueries];  // The rows to which the page is not faint.
  std::int64_t count = 0;
  in_fours(outputs.rows, [&]<int kRows>(std::int64_t first) SPANSTEP_LAMBDA {
    V of_means[kRows];
    V of_outlier[kRows];
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      const float weight = outlier >= 0 ? weights[first + n][outlier] : 0;
      of_means[n] = splat(0);
      of_outlier[n] = splat(weight);
      needy[count] = first + n;
      count += tile.excess[first + n] <= weight ? 0 : 1;
    });
    for (std::int64_t t = 0; t < weights.columns; t += kLanes) {
      unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
        of_means[n] =
            hn::MulAdd(load(weights[first + n] + t), load(scales.centered + t), of_means[n]);
      });
    }
    sum_across_lanes(of_means);
    for (std::int64_t c = 0; c < outputs.columns; c += kLanes) {
      const V mean = load(scales.means + c);
      const V token = load(scales.outlier + c);
      unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
        float* at = outputs[first + n] + c;
        store(hn::MulAdd(of_outlier[n], token, hn::MulAdd(of_means[n], mean, load(at))), at);
      });
    }
  });
  if (count == 0) return;

  // Those rows move up, so that the product has no gaps.
  for (std::int64_t n = 0; n < count; ++n) {
    const float* from = weights[needy[n]];
    for (std::int64_t t = 0; t < weights.columns; t += kLanes)
      store(hn::Mul(load(from + t), load(scales.token_scales + t)), weights[n] + t);
    clear_padding(weights[n], weights.columns);
  }
  const FloatMatrix sums = {tile.scratch, count, outputs.columns, outputs.stride};
  multiply_codes(weights.row_slice(0, count), values, sums);
  unrotate_rows(sums);
  for (std::int64_t c = 0; c < outputs.columns; c += kLanes) {
    const V scale = load(scales.channel_scales + c);
    for (std::int64_t n = 0; n < count; ++n)
      store(hn::MulAdd(load(sums[n] + c), scale, load(outputs[needy[n]] + c)),
            outputs[needy[n]] + c);
  }
}

/// exp(x) for x <= 0, with an absolute error below 3e-7. It is 0 below -85, and NaN for NaN.
SPANSTEP_INLINE V exp_nonpositive(V x) {
  // exp(x) = 2^n 2^fraction. Adding this rounds to the integer n, and leaves n + 127, which is the
  // exponent field of 2^n, in the sum's low bits.
  const V rounder = splat(kRounder + 127);
  const V log2_e = splat(1.44269504F);
  const V rounded = hn::MulAdd(x, log2_e, rounder);
  const V fraction = hn::MulAdd(x, log2_e, hn::Sub(rounder, rounded));
  V series = splat(1.32647272e-3F);  // Fitted for the least relative error, and exact at 0.
  constexpr float kTerms[] = {9.67151299e-3F, 5.55073358e-2F, 0.240222424F, 0.693147004F, 1};
  unrolled<5>([&](int k)
                  SPANSTEP_LAMBDA { series = hn::MulAdd(series, fraction, splat(kTerms[k])); });
  const V result = hn::Mul(series, from_bits(hn::ShiftLeft<23>(bits_of(rounded))));
  return hn::IfThenElseZero(hn::Not(hn::Lt(x, splat(-85))), result);
}

/// x becomes cap * tanh(x / cap).
SPANSTEP_INLINE void soft_cap(float* scores, std::int64_t count, float cap) {
  for (std::int64_t t = 0; t < count; t += kLanes) {
    const V x = load(scores + t);
    const V ratio = hn::Min(hn::Max(hn::Div(x, splat(cap)), splat(-20)), splat(20));
    // The cap would hide a score that has overflowed. x - x is NaN for such a score, and else 0.
    store(hn::MulAdd(hn::Tanh(kF, ratio), splat(cap), hn::Sub(x, x)), scores + t);
  }
}

[[gnu::noinline]] void raise_max(SoftmaxState& state, float max, FloatMatrix output) {
  const V rescale = exp_nonpositive(splat(state.max - max));
  for (std::int64_t c = 0; c < output.columns; c += kLanes)
    store(hn::Mul(load(output.data + c), rescale), output.data + c);
  state = {max, state.sum * hn::GetLane(rescale), state.faint_weight * hn::GetLane(rescale)};
}

template <int kRows>
SPANSTEP_INLINE void softmax_of_rows(const QueryTile& tile, std::int64_t first) {
  const FloatMatrix scores = tile.scores.row_slice(first, kRows);
  V maxima[kRows];
  V sums[kRows];
  unrolled<kRows>([&](int n) SPANSTEP_LAMBDA { maxima[n] = load(scores[n]); });
  for (std::int64_t t = kLanes; t < scores.columns; t += kLanes) {
    unrolled<kRows>([&](int n)
                        SPANSTEP_LAMBDA { maxima[n] = hn::Max(maxima[n], load(scores[n] + t)); });
  }
  max_across_lanes(maxima);
  float seen[kRows];
  unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
    SoftmaxState& state = tile.softmax[first + n];
    const Columns all = {0, scores.columns};
    const Columns& columns = tile.seen != nullptr ? tile.seen[first + n] : all;
    seen[n] = static_cast<float>(columns.end - columns.first);
    const float run_max = hn::GetLane(maxima[n]);
    if (run_max > state.max) raise_max(state, run_max, tile.outputs.row_slice(first + n, 1));
    // Scores that have all overflowed to -infinity would pass for masked ones.
    if (!__builtin_isfinite(run_max) && seen[n] > 0) state.sum = __builtin_nanf("");
    maxima[n] = splat(state.max);
    sums[n] = splat(0);
  });
  for (std::int64_t t = 0; t < scores.columns; t += kLanes) {
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      const V weight = exp_nonpositive(hn::Sub(load(scores[n] + t), maxima[n]));
      store(weight, scores[n] + t);
      sums[n] = hn::Add(sums[n], weight);
    });
  }
  sum_across_lanes(sums);
  unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
    SoftmaxState& state = tile.softmax[first + n];
    state.sum += hn::GetLane(sums[n]);
    tile.excess[first + n] = hn::GetLane(sums[n]) - state.faint_weight * seen[n];
  });
}

void online_softmax(const QueryTile& tile, float cap) {
  const FloatMatrix scores = tile.scores;
  SPANSTEP_ASSERT(is_padded(scores) && scores.columns > 0 && scores.rows <= kTileQueries);
  const bool is_plain = cap == 0 && tile.seen == nullptr && scores.columns % kLanes == 0;
  for (std::int64_t n = 0; !is_plain && n < scores.rows; ++n) {
    if (cap > 0) soft_cap(scores[n], scores.columns, cap);
    const auto [first, end] = tile.seen != nullptr ? tile.seen[n] : Columns{0, scores.columns};
    SPANSTEP_ASSERT(0 <= first && first <= end && end <= scores.columns);
    // The mask also covers the padding of the last vector.
    for (std::int64_t t = 0; t < first; ++t) scores[n][t] = -__builtin_inff();
    for (std::int64_t t = end; t < padded(scores.columns); ++t) scores[n][t] = -__builtin_inff();
  }
  in_fours(scores.rows, [&]<int kRows>(std::int64_t first)
                            SPANSTEP_LAMBDA { softmax_of_rows<kRows>(tile, first); });
}

}  // namespace
}  // namespace cache

const KvKernels kKvKernels = {.unpack_scales = cache::unpack_scales,
                              .dequantize = cache::dequantize,
                              .score_keys = cache::score_keys,
                              .online_softmax = cache::online_softmax,
                              .add_values = cache::add_values,
                              .multiply = cache::multiply,
                              .add_moments = cache::add_moments,
                              .rotate_rows = cache::rotate_rows,
                              .rotate_columns = cache::rotate_columns,
                              .round_to_dtype = cache::round_to_dtype,
                              .channel_statistics = cache::channel_statistics,
                              .token_rms = cache::token_rms,
                              .normalize_channels = cache::normalize_channels,
                              .factor_hessian = cache::factor_hessian,
                              .round_tokens = cache::round_tokens,
                              .pack = cache::pack};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
