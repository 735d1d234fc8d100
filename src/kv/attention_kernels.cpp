// Reading a closed page. Queries are carried into its rotated space, and the mixed values out of
// it, so attention needs no token decoded.
#include "kv/kernel_parts.h"

// After simd.h, which configures Highway.
#include <hwy/contrib/math/math-inl.h>

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace cache {
namespace {

/// The outstanding token, or -1.
SPANSTEP_INLINE std::int64_t outstanding_of(const KvLane& lane) {
  return (lane.outstanding->form & Outstanding::kPresent) != 0 ? lane.outstanding->token : -1;
}

/// The products prefetch the next lane's codes, and this its statistics.
SPANSTEP_INLINE void prefetch_statistics(const KvLane* lane) {
  if (lane == nullptr) return;
  for (const auto* at = reinterpret_cast<const std::int8_t*>(lane->outstanding);
       at < lane->channel_scales + lane->dim; at += 64)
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

void unpack(const KvLane& lane, const LaneFloats& floats) {
  const std::uint16_t form = lane.outstanding->form;
  const DType type = (form & Outstanding::kF16) != 0 ? DType::f16 : DType::bf16;
  for (std::int64_t c = 0; c < lane.dim; c += kLanes) {
    const std::int64_t live = least(kLanes, lane.dim - c);
    const V mean = first_lanes(load_bf16(lane.means + c), live);
    const V own = first_lanes(load_as(type, lane.outstanding_numbers + c), live);
    const auto codes = hn::LoadU(hn::Rebind<std::int8_t, Floats>(), lane.channel_scales + c);
    store(mean, floats.means + c);
    store((form & Outstanding::kCentered) != 0 ? hn::Add(own, mean) : own, floats.outstanding + c);
    store(first_lanes(quarter_powers(hn::PromoteTo(kI, codes)), live), floats.channel_scales + c);
  }
  const VI skipped = hn::Set(kI, static_cast<std::int32_t>(outstanding_of(lane)));
  for (std::int64_t t = 0; t < lane.tokens; t += kLanes) {
    const VI token = hn::Add(hn::Iota(kI, 0), hn::Set(kI, static_cast<std::int32_t>(t)));
    const auto past = hn::Gt(token, hn::Set(kI, static_cast<std::int32_t>(lane.tokens - 1)));
    const auto none = hn::RebindMask(kF, hn::Or(past, hn::Eq(token, skipped)));
    const V scale = load_bf16(lane.token_scales + t);
    const V centered = hn::MulAdd(hn::CopySign(splat(1), scale), splat(0.5F), splat(0.5F));
    store(hn::IfThenZeroElse(none, hn::Abs(scale)), floats.token_scales + t);
    store(hn::IfThenZeroElse(none, centered), floats.centered + t);
  }
}

void decode(const KvLane& lane, const LaneFloats& f, const KvRows& out) {
  const std::int64_t depth = lane.is_keys ? lane.dim : lane.tokens;
  const std::int64_t length = lane.is_keys ? lane.tokens : lane.dim;
  expand(lane, out);
  // The statistics of the length are vectors, and those of the depth are the same in all lanes.
  const auto each = [&](auto action) SPANSTEP_LAMBDA {
    for (std::int64_t r = 0; r < depth; ++r) {
      for (std::int64_t i = 0; i < length; i += kLanes) {
        const auto of_token = [&](const float* numbers) SPANSTEP_LAMBDA {
          return lane.is_keys ? load(numbers + i) : splat(numbers[r]);
        };
        const auto of_channel = [&](const float* numbers) SPANSTEP_LAMBDA {
          return lane.is_keys ? splat(numbers[r]) : load(numbers + i);
        };
        float* at = out.data + r * out.stride + i;
        store(action(load(at), of_token, of_channel), at);
      }
    }
  };
  const KvRows rows = {out.data, out.stride, depth};
  lane.is_keys ? rotate_columns(rows, true) : rotate_rows(rows, lane.dim, true);
  each([&](V x, auto of_token, auto of_channel) SPANSTEP_LAMBDA {
    return hn::MulAdd(hn::Mul(x, of_token(f.token_scales)), of_channel(f.channel_scales),
                      hn::Mul(of_channel(f.means), of_token(f.centered)));
  });
  const std::int64_t token = outstanding_of(lane);
  for (std::int64_t c = 0; token >= 0 && c < lane.dim; ++c)
    out.data[lane.is_keys ? c * out.stride + token : token * out.stride + c] = f.outstanding[c];
}

void score(const KvLane& keys, const LaneFloats& floats, const KvRows& queries, float* turned,
           const KvRows& scores) {
  const LaneFloats f = floats;
  const std::int64_t dim = keys.dim;
  const std::int64_t tokens = keys.tokens;
  for (std::int64_t row = 0; row < queries.count * queries.stride; row += queries.stride) {
    for (std::int64_t c = 0; c < dim; c += kLanes)
      store(hn::Mul(load(queries.data + row + c), load(f.channel_scales + c)), turned + row + c);
  }
  prefetch_statistics(keys.next);
  rotate_rows({turned, queries.stride, queries.count}, dim, false);
  multiply_codes({turned, queries.stride, queries.count}, keys, scores);
  const std::int64_t token = outstanding_of(keys);
  for (std::int64_t n = 0; n < queries.count; ++n) {
    V with_means = hn::Zero(kF);
    V with_outstanding = hn::Zero(kF);
    for (std::int64_t c = 0; c < dim; c += kLanes) {
      const V query = load(queries.data + n * queries.stride + c);
      with_means = hn::MulAdd(query, load(f.means + c), with_means);
      with_outstanding = hn::MulAdd(query, load(f.outstanding + c), with_outstanding);
    }
    with_means = hn::SumOfLanes(kF, with_means);
    float* row = scores.data + n * scores.stride;
    for (std::int64_t t = 0; t < tokens; t += kLanes) {
      const V offset = hn::Mul(with_means, load(f.centered + t));
      store(hn::MulAdd(load(row + t), load(f.token_scales + t), offset), row + t);
    }
    if (token >= 0) row[token] = sum_of(with_outstanding);
  }
}

void mix(const KvLane& values, const LaneFloats& floats, const KvRows& weights, float* mixed,
         const KvRows& sums) {
  const LaneFloats f = floats;
  const std::int64_t dim = values.dim;
  const std::int64_t tokens = values.tokens;
  const std::int64_t token = outstanding_of(values);
  for (std::int64_t n = 0; n < sums.count; ++n) {
    float* row = weights.data + n * weights.stride;
    const V of_outstanding = splat(token >= 0 ? row[token] : 0);
    V of_means = hn::Zero(kF);
    for (std::int64_t t = 0; t < tokens; t += kLanes) {
      of_means = hn::MulAdd(load(row + t), load(f.centered + t), of_means);
      store(hn::Mul(load(row + t), load(f.token_scales + t)), row + t);
    }
    of_means = hn::SumOfLanes(kF, of_means);
    float* sum = sums.data + n * sums.stride;
    for (std::int64_t c = 0; c < dim; c += kLanes) {
      const V with_means = hn::MulAdd(of_means, load(f.means + c), load(sum + c));
      store(hn::MulAdd(of_outstanding, load(f.outstanding + c), with_means), sum + c);
    }
  }
  const KvRows turned = {mixed, sums.stride, sums.count};
  multiply_codes(weights, values, turned);
  prefetch_statistics(values.next);
  rotate_rows(turned, dim, true);
  for (std::int64_t row = 0; row < turned.count * turned.stride; row += turned.stride) {
    float* sum = sums.data + row;
    for (std::int64_t c = 0; c < dim; c += kLanes)
      store(hn::MulAdd(load(mixed + row + c), load(f.channel_scales + c), load(sum + c)), sum + c);
  }
}

/// exp(x) for x <= 0, within 3e-7 of exp(0). It is 0 below -85, and keeps NaN.
SPANSTEP_INLINE V fading_exp(V x) {
  const V power = hn::Mul(x, splat(1.44269504F));
  const V shifted = hn::Add(power, splat(0x1.8p23F + 127));  // Its low bits are the exponent.
  const V rest = hn::Sub(power, hn::Sub(shifted, splat(0x1.8p23F + 127)));
  V series = splat(1.54035304e-4F);  // ln(2)^k / k!
  constexpr float kTerms[] = {1.33335581e-3F, 9.61812911e-3F, 5.55041087e-2F,
                              0.240226507F,   0.693147181F,   1};
  unrolled<6>([&](int k) SPANSTEP_LAMBDA { series = hn::MulAdd(series, rest, splat(kTerms[k])); });
  const V result = hn::Mul(series, from_bits(hn::ShiftLeft<23>(bits_of(shifted))));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-85)), result);
}

void soften(float* scores, std::int64_t count, std::int64_t begin, std::int64_t end, float cap,
            Softmax& softmax, float* sums, std::int64_t dim) {
  for (std::int64_t t = 0; cap > 0 && t < count; t += kLanes) {
    const V x = load(scores + t);
    const V ratio = hn::Min(hn::Max(hn::Div(x, splat(cap)), splat(-20)), splat(20));
    // x - x is NaN where a score has overflowed.
    store(hn::MulAdd(hn::Tanh(kF, ratio), splat(cap), hn::Sub(x, x)), scores + t);
  }
  const std::int64_t whole = (count + kLanes - 1) / kLanes * kLanes;
  for (std::int64_t t = 0; t < begin; ++t) scores[t] = -__builtin_inff();
  for (std::int64_t t = end; t < whole; ++t) scores[t] = -__builtin_inff();
  V top = load(scores);
  for (std::int64_t t = kLanes; t < count; t += kLanes) top = hn::Max(top, load(scores + t));
  const float greatest = hn::GetLane(hn::MaxOfLanes(kF, top));
  if (greatest > softmax.top) {
    const V fade = fading_exp(splat(softmax.top - greatest));
    for (std::int64_t c = 0; c < dim; c += kLanes) store(hn::Mul(load(sums + c), fade), sums + c);
    softmax = {greatest, softmax.total * hn::GetLane(fade)};
  }
  top = splat(softmax.top);
  V total = hn::Zero(kF);
  for (std::int64_t t = 0; t < count; t += kLanes) {
    const V weight = fading_exp(hn::Sub(load(scores + t), top));
    store(weight, scores + t);
    total = hn::Add(total, weight);
  }
  softmax.total += sum_of(total) + (begin < end ? greatest * 0 : 0);
}

}  // namespace
}  // namespace cache

const KvKernels kKvKernels = {
    cache::multiply, cache::rotate_rows, cache::rotate_columns, cache::add_moments,
    cache::unpack,   cache::decode,      cache::score,          cache::mix,
    cache::soften,   cache::narrow,      cache::row_spreads,    cache::column_rms,
    cache::center,   cache::factor,      cache::round_tokens,   cache::pack};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
