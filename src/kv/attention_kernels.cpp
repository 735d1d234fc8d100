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

/// Prefetches all of a head but its codes, which `multiply_codes` prefetches.
SPANSTEP_INLINE void prefetch_scales(const PackedHead* head) {
  if (head == nullptr) return;
  for (const auto* at = reinterpret_cast<const std::int8_t*>(head->outlier);
       at < head->channel_scales + head->dim; at += 64)
    prefetch(at);
}

/// 2^(code / 4)
SPANSTEP_INLINE V quarter_powers(VI code) {
  const auto where = [&](int bit, float factor) SPANSTEP_LAMBDA {
    const auto set = hn::RebindMask(kF, hn::TestBit(code, hn::Set(kI, bit)));
    return hn::IfThenElse(set, splat(factor), splat(1));
  };
  const VI exponent = hn::Add(hn::ShiftRight<2>(code), hn::Set(kI, 127));
  return hn::Mul(hn::Mul(where(1, 1.18920712F), where(2, 1.41421356F)),
                 hn::BitCast(kF, hn::ShiftLeft<23>(exponent)));
}

void unpack_scales(const PackedHead& head, const HeadScales& scales) {
  const std::uint16_t flags = head.outlier->flags;
  const DType outlier_type = (flags & Outlier::kF16) != 0 ? DType::f16 : DType::bf16;
  for (std::int64_t c = 0; c < head.dim; c += kLanes) {
    const std::int64_t live = least(kLanes, head.dim - c);
    const V mean = first_lanes(load_bf16(head.means + c), live);
    const V outlier = first_lanes(load_as(outlier_type, head.outlier_numbers + c), live);
    const auto codes = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), head.channel_scales + c);
    store(mean, scales.means + c);
    store((flags & Outlier::kCentered) != 0 ? hn::Add(outlier, mean) : outlier, scales.outlier + c);
    store(first_lanes(quarter_powers(hn::PromoteTo(kI, codes)), live), scales.channel_scales + c);
  }
  const VI outlier = hn::Set(kI, static_cast<std::int32_t>(outlier_of(head)));
  for (std::int64_t t = 0; t < head.tokens; t += kLanes) {
    const VI token = hn::Add(hn::Iota(kI, 0), hn::Set(kI, static_cast<std::int32_t>(t)));
    const auto is_padding = hn::Gt(token, hn::Set(kI, static_cast<std::int32_t>(head.tokens - 1)));
    const auto has_no_codes = hn::RebindMask(kF, hn::Or(is_padding, hn::Eq(token, outlier)));
    const V scale = load_bf16(head.token_scales + t);
    // 0 where the scale's sign bit is set, and else 1.
    const V centered = hn::MulAdd(hn::CopySign(splat(1), scale), splat(0.5F), splat(0.5F));
    store(hn::IfThenZeroElse(has_no_codes, hn::Abs(scale)), scales.token_scales + t);
    store(hn::IfThenZeroElse(has_no_codes, centered), scales.centered + t);
  }
}

void dequantize(const PackedHead& head, const HeadScales& scales, FloatMatrix out) {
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

// dot(q, k[t]) = token_scales[t] * dot(R(channel_scales * q), levels[codes[t]])
//                + centered[t] * dot(q, means)
// The outlier's score is dot(q, outlier).
void score_keys(const PackedHead& keys, const HeadScales& key_scales, ConstFloatMatrix queries,
                FloatMatrix scores, float* scratch) {
  const HeadScales scales = key_scales;  // A copy, which the stores below cannot alias.
  const FloatMatrix rotated = {scratch, queries.rows, queries.columns, queries.stride};
  for (std::int64_t n = 0; n < queries.rows; ++n) {
    for (std::int64_t c = 0; c < queries.columns; c += kLanes)
      store(hn::Mul(load(queries[n] + c), load(scales.channel_scales + c)), rotated[n] + c);
  }
  prefetch_scales(keys.next);
  rotate_rows(rotated);
  multiply_codes(rotated, keys, scores);

  const std::int64_t outlier = outlier_of(keys);
  for (std::int64_t n = 0; n < queries.rows; ++n) {
    V dot_means = hn::Zero(kF);
    V dot_outlier = hn::Zero(kF);
    for (std::int64_t c = 0; c < queries.columns; c += kLanes) {
      const V query = load(queries[n] + c);
      dot_means = hn::MulAdd(query, load(scales.means + c), dot_means);
      dot_outlier = hn::MulAdd(query, load(scales.outlier + c), dot_outlier);
    }
    dot_means = hn::SumOfLanes(kF, dot_means);
    for (std::int64_t t = 0; t < scores.columns; t += kLanes) {
      const V offset = hn::Mul(dot_means, load(scales.centered + t));
      store(hn::MulAdd(load(scores[n] + t), load(scales.token_scales + t), offset), scores[n] + t);
    }
    if (outlier >= 0) scores[n][outlier] = sum_of(dot_outlier);
  }
}

// With sums over the tokens t, and weights p:
//
//   sum p[t] v[t] = channel_scales * R' (sum p[t] token_scales[t] levels[codes[t]])
//                   + (sum p[t] centered[t]) * means + p[outlier] * outlier
void add_values(const PackedHead& values, const HeadScales& value_scales, FloatMatrix weights,
                FloatMatrix outputs, float* scratch) {
  const HeadScales scales = value_scales;  // A copy, which the stores below cannot alias.
  const std::int64_t outlier = outlier_of(values);
  for (std::int64_t n = 0; n < outputs.rows; ++n) {
    const V outlier_weight = splat(outlier >= 0 ? weights[n][outlier] : 0);
    V means_weight = hn::Zero(kF);
    for (std::int64_t t = 0; t < weights.columns; t += kLanes) {
      const V weight = load(weights[n] + t);
      means_weight = hn::MulAdd(weight, load(scales.centered + t), means_weight);
      store(hn::Mul(weight, load(scales.token_scales + t)), weights[n] + t);
    }
    means_weight = hn::SumOfLanes(kF, means_weight);
    for (std::int64_t c = 0; c < outputs.columns; c += kLanes) {
      const V with_means = hn::MulAdd(means_weight, load(scales.means + c), load(outputs[n] + c));
      store(hn::MulAdd(outlier_weight, load(scales.outlier + c), with_means), outputs[n] + c);
    }
  }

  const FloatMatrix sums = {scratch, outputs.rows, outputs.columns, outputs.stride};
  multiply_codes(weights, values, sums);
  prefetch_scales(values.next);
  unrotate_rows(sums);
  for (std::int64_t n = 0; n < outputs.rows; ++n) {
    for (std::int64_t c = 0; c < outputs.columns; c += kLanes) {
      store(hn::MulAdd(load(sums[n] + c), load(scales.channel_scales + c), load(outputs[n] + c)),
            outputs[n] + c);
    }
  }
}

/// exp(x) for x <= 0, with an absolute error below 3e-7. It is 0 below -85, and NaN for NaN.
SPANSTEP_INLINE V exp_nonpositive(V x) {
  // exp(x) = 2^n 2^fraction. Adding this rounds to the integer n, and leaves n + 127, which is the
  // exponent field of 2^n, in the sum's low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const V power = hn::Mul(x, splat(1.44269504F));
  const V rounded = hn::Add(power, splat(kRounder));
  const V fraction = hn::Sub(power, hn::Sub(rounded, splat(kRounder)));
  V series = splat(1.54035304e-4F);  // The Taylor series, whose terms are ln(2)^k / k!.
  constexpr float kTerms[] = {1.33335581e-3F, 9.61812911e-3F, 5.55041087e-2F,
                              0.240226507F,   0.693147181F,   1};
  unrolled<6>([&](int k)
                  SPANSTEP_LAMBDA { series = hn::MulAdd(series, fraction, splat(kTerms[k])); });
  const V result = hn::Mul(series, from_bits(hn::ShiftLeft<23>(bits_of(rounded))));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-85)), result);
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

void online_softmax(float* scores, std::int64_t count, std::int64_t begin, std::int64_t end,
                    float cap, SoftmaxState& state, float* output, std::int64_t dim) {
  if (cap > 0) soft_cap(scores, count, cap);
  // The mask also covers the padding of the last vector.
  const std::int64_t whole = (count + kLanes - 1) / kLanes * kLanes;
  for (std::int64_t t = 0; t < begin; ++t) scores[t] = -__builtin_inff();
  for (std::int64_t t = end; t < whole; ++t) scores[t] = -__builtin_inff();

  V maxima = load(scores);
  for (std::int64_t t = kLanes; t < count; t += kLanes) maxima = hn::Max(maxima, load(scores + t));
  const float run_max = hn::GetLane(hn::MaxOfLanes(kF, maxima));
  if (run_max > state.max) {
    const V rescale = exp_nonpositive(splat(state.max - run_max));
    for (std::int64_t c = 0; c < dim; c += kLanes)
      store(hn::Mul(load(output + c), rescale), output + c);
    state = {run_max, state.sum * hn::GetLane(rescale)};
  }

  const V max = splat(state.max);
  V sum = hn::Zero(kF);
  for (std::int64_t t = 0; t < count; t += kLanes) {
    const V weight = exp_nonpositive(hn::Sub(load(scores + t), max));
    store(weight, scores + t);
    sum = hn::Add(sum, weight);
  }
  state.sum += sum_of(sum);
  // Scores that have all overflowed to -infinity would pass for masked ones.
  if (begin < end && !__builtin_isfinite(run_max)) state.sum = __builtin_nanf("");
}

}  // namespace
}  // namespace cache

const KvKernels kKvKernels = {.unpack_scales = cache::unpack_scales,
                              .dequantize = cache::dequantize,
                              .score_keys = cache::score_keys,
                              .add_values = cache::add_values,
                              .online_softmax = cache::online_softmax,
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
