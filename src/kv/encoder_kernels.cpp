// Closing a page. Arrays are [dim, width], so a vector's lanes are tokens that never meet.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

/// The scales that a token tries, as multiples of its RMS: `rounds * kTrials` of them, spaced
/// evenly in their logarithm.
struct Ladder {
  int rounds;
  float first;
  float ratio;
};

constexpr Ladder kPlainLadder = {2, 0.84F, 1.052F};
/// Feedback widens the values, and makes each trial a fresh draw of the errors.
constexpr Ladder kFeedbackLadder = {2, 0.9F, 1.045F};
/// In wide heads a trial costs more, and the draws differ less.
constexpr Ladder kWideFeedbackLadder = {1, 0.94F, 1.06F};

constexpr std::int64_t kTrialStride = kTrials * kLanes;

// Two ways to search the upper half of the levels by rank. `edge` gives the least number that
// rounds to a rank above 0, and `level` the level of a code, given also its rank and sign.

template <TableSize kSize>
struct TableLevels {
  [[nodiscard]] SPANSTEP_INLINE V edge(VI rank) const { return look_up<kSize>(edges, rank); }
  [[nodiscard]] SPANSTEP_INLINE V level(VI /*code*/, VI rank, V sign) const {
    return hn::CopySignToAbs(look_up<kSize>(table, rank), sign);
  }

  const float* table;
  const float* edges;
};

/// Above 4 bits, edges are computed and not read. They are off by as much as the levels are
/// rounded.
struct CurveLevels {
  [[nodiscard]] SPANSTEP_INLINE V edge(VI rank) const {
    const V t = hn::Mul(hn::ConvertTo(kF, rank), splat(step));
    const V square = hn::Mul(t, t);
    return hn::Mul(t, hn::MulAdd(hn::Mul(square, square), splat(bend), splat(2)));
  }
  [[nodiscard]] SPANSTEP_INLINE V level(VI code, VI /*rank*/, V /*sign*/) const {
    return look_up<TableSize::many>(table, code);
  }

  const float* table;
  float step;
  float bend;
};

/// Calls `body` with the fastest of them.
template <class Body>
SPANSTEP_INLINE void with_levels(const KvLevels& levels, Body body) {
  const int half = 1 << (levels.bits - 1);
  if (levels.slope > 0)
    return body(CurveLevels{levels.table, 1 / static_cast<float>(half), levels.bend});
  const float* table = levels.table + half;
  const float* edges = levels.edges;
  if constexpr (kLanes >= 4) {
    const TableSize size = table_size(half);
    if (size == TableSize::one) return body(TableLevels<TableSize::one>{table, edges});
    if (size == TableSize::two) return body(TableLevels<TableSize::two>{table, edges});
  }
  body(TableLevels<TableSize::many>{table, edges});
}

/// The codes of the levels nearest to `x`, and those levels.
template <class Levels>
SPANSTEP_INLINE void nearest(const Levels& levels, int bits, const V (&x)[kTrials],
                             VI (&code)[kTrials], V (&level)[kTrials]) {
  const int half = 1 << (bits - 1);
  VI rank[kTrials];
  const auto rise = [&](int k, V edge, VI step) SPANSTEP_LAMBDA {
    return hn::IfThenElseZero(hn::RebindMask(kI, hn::Lt(edge, hn::Abs(x[k]))), step);
  };
  const VI middle = hn::Set(kI, half / 2);
  unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA { rank[k] = rise(k, levels.edge(middle), middle); });
  for (int size = half / 4; size > 0; size /= 2) {
    const VI step = hn::Set(kI, size);
    unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
      rank[k] = hn::Add(rank[k], rise(k, levels.edge(hn::Add(rank[k], step)), step));
    });
  }
  unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
    const VI negative = hn::ShiftRight<31>(hn::BitCast(kI, x[k]));
    code[k] = hn::Add(hn::Xor(rank[k], negative), hn::Set(kI, half));
    level[k] = levels.level(code[k], rank[k], x[k]);
  });
}

/// Of a vector of tokens u and their errors e, in the metric of the cost.
struct TrialSums {
  V error_error[kTrials];
  V token_error[kTrials];
};

/// Rounds a vector of tokens, times each of `factors`, channel by channel. With feedback, a
/// channel's target takes in the errors before it (Babai's nearest plane, as in GPTQ): those of
/// earlier blocks by one product, and those of its own block one by one.
template <class Levels>
TrialSums try_scales(const Levels levels, int bits, const KvRows tokens, const float* shaped,
                     const float (&factors)[kTrials], const Feedback feedback,
                     const RoundingScratch scratch) {
  const std::int64_t stride = padded(tokens.count);
  TrialSums sums;
  unrolled<kTrials>([&](int k)
                        SPANSTEP_LAMBDA { sums.error_error[k] = sums.token_error[k] = splat(0); });
  for (std::int64_t c = 0; c < tokens.count; ++c) {
    V wanted[kTrials];
    V target[kTrials];
    unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
      target[k] = wanted[k] = hn::Mul(load(tokens.data + c * tokens.stride), splat(factors[k]));
    });
    if (feedback.carry != nullptr) {
      const float* carry = feedback.carry + c * stride;
      const std::int64_t block = c / kPad * kPad;
      if (c == block) {
        multiply({carry, stride, 1}, {scratch.errors, kTrialStride, block, kTrialStride},
                 {scratch.carried, kTrialStride, least(kPad, tokens.count - block)}, false);
      }
      const auto add = [&](float factor, const float* errors) SPANSTEP_LAMBDA {
        unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
          target[k] = hn::MulAdd(splat(factor), load(errors + k * kLanes), target[k]);
        });
      };
      add(1, scratch.carried + (c - block) * kTrialStride);
      for (std::int64_t j = block; j < c; ++j) add(carry[j], scratch.errors + j * kTrialStride);
    }
    VI code[kTrials];
    V level[kTrials];
    nearest(levels, bits, target, code, level);
    const V weight = splat(feedback.carry != nullptr ? feedback.weights[c] : 1);
    unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
      const std::int64_t at = c * kTrialStride + k * kLanes;
      store(hn::Sub(wanted[k], level[k]), scratch.errors + at);
      store(hn::BitCast(kF, code[k]), scratch.codes + at);
      const V error = hn::Sub(target[k], level[k]);
      const V weighted = hn::Mul(error, weight);
      sums.error_error[k] = hn::MulAdd(weighted, error, sums.error_error[k]);
      sums.token_error[k] =
          hn::MulAdd(weighted, load(shaped + c * tokens.stride), sums.token_error[k]);
    });
  }
  return sums;
}

/// For a vector of tokens of unit RMS: writes the best trial's codes, and gives its scales.
///
/// A trial's scale is the one under which the error is at right angles to the token. The
/// least-squares scale would shrink every key, and with it the scores that matter most.
template <class Levels>
V search_scales(const Levels& levels, int bits, const KvRows& tokens, const float* shaped,
                const Feedback& feedback, const RoundingScratch& scratch, std::uint8_t* codes) {
  const hn::Rebind<std::uint8_t, Floats> bytes;
  V square = hn::Zero(kF);
  for (std::int64_t c = 0; c < tokens.count; ++c) {
    const V x = load(shaped + c * tokens.stride);
    square = hn::MulAdd(hn::Mul(x, x), splat(feedback.carry != nullptr ? feedback.weights[c] : 1),
                        square);
  }
  const Ladder ladder = feedback.carry == nullptr ? kPlainLadder
                        : tokens.count <= 64      ? kFeedbackLadder
                                                  : kWideFeedbackLadder;
  float nominal = ladder.first;
  V best_cost = splat(__builtin_inff());
  V best_scale = hn::Zero(kF);
  for (int round = 0; round < ladder.rounds; ++round) {
    float factors[kTrials];
    for (float& factor : factors) {
      factor = 1 / nominal;
      nominal *= ladder.ratio;
    }
    const TrialSums sums = try_scales(levels, bits, tokens, shaped, factors, feedback, scratch);
    VI winner = hn::Set(kI, -1);
    for (int k = 0; k < kTrials; ++k) {
      const V along = hn::Div(sums.token_error[k], square);  // The error's part along the token.
      const V across = hn::NegMulAdd(along, sums.token_error[k], sums.error_error[k]);
      const V scale = hn::Div(splat(1), hn::Max(hn::Sub(splat(factors[k]), along), splat(0.25F)));
      const V cost = hn::Mul(across, hn::Mul(scale, scale));
      const auto better = hn::Lt(cost, best_cost);  // Never for a token of zeros.
      best_cost = hn::IfThenElse(better, cost, best_cost);
      best_scale = hn::IfThenElse(better, scale, best_scale);
      winner = hn::IfThenElse(hn::RebindMask(kI, better), hn::Set(kI, k), winner);
    }
    for (std::int64_t c = 0; c < tokens.count; ++c) {
      std::uint8_t* at = codes + c * tokens.stride;
      VI code = round == 0 ? hn::Zero(kI) : hn::PromoteTo(kI, hn::LoadU(bytes, at));
      unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
        const VI tried = hn::BitCast(kI, load(scratch.codes + c * kTrialStride + k * kLanes));
        code = hn::IfThenElse(hn::Eq(winner, hn::Set(kI, k)), tried, code);
      });
      hn::StoreU(hn::DemoteTo(bytes, code), bytes, at);
    }
  }
  return best_scale;
}

}  // namespace

void narrow(const KvRows& rows, DType dtype) {
  for (float* at = rows.data; at < rows.data + rows.count * rows.stride; at += kLanes)
    store(round_to(dtype, load(at)), at);
}

void row_spreads(const KvRows& rows, const float* weights, float* means, float* deviations) {
  const std::int64_t width = rows.stride;
  const auto sum_over = [&](auto term) SPANSTEP_LAMBDA {
    V sum = hn::Zero(kF);
    for (std::int64_t t = 0; t < width; t += kLanes)
      sum = hn::MulAdd(term(t), load(weights + t), sum);
    return hn::SumOfLanes(kF, sum);
  };
  const V count = sum_over([](std::int64_t) SPANSTEP_LAMBDA { return splat(1); });
  const V share = hn::Div(splat(1), hn::Max(count, splat(1)));
  for (std::int64_t c = 0; c < rows.count; ++c) {
    const float* row = rows.data + c * width;
    const V mean =
        hn::Mul(share, sum_over([&](std::int64_t t) SPANSTEP_LAMBDA { return load(row + t); }));
    const auto offset = [&](std::int64_t t) SPANSTEP_LAMBDA {
      return hn::Mul(hn::Sub(load(row + t), mean), load(weights + t));
    };
    // In units of their total, no square overflows and none that matters underflows.
    const V unit =
        hn::Max(sum_over([&](std::int64_t t) SPANSTEP_LAMBDA { return hn::Abs(offset(t)); }),
                splat(1e-37F));
    const V inverse = hn::Div(splat(1), unit);
    const V squares = sum_over([&](std::int64_t t) SPANSTEP_LAMBDA {
      const V x = hn::Mul(offset(t), inverse);
      return hn::Mul(x, x);
    });
    means[c] = hn::GetLane(mean);
    deviations[c] = hn::GetLane(unit) * __builtin_sqrtf(hn::GetLane(hn::Mul(squares, share)));
  }
}

void column_rms(const KvRows& rows, const float* offsets, const float* factors, float* out) {
  for (std::int64_t t = 0; t < rows.stride; t += kLanes) {
    Wide sum;
    for (std::int64_t c = 0; c < rows.count; ++c) {
      const V x = hn::Sub(load(rows.data + c * rows.stride + t),
                          splat(offsets != nullptr ? offsets[c] : 0));
      sum.add_square(Wide(hn::Mul(x, splat(factors != nullptr ? factors[c] : 1))));
    }
    double sums[kLanes];
    sum.store_to(sums);
    for (std::int64_t i = 0; i < kLanes; ++i)
      out[t + i] = static_cast<float>(__builtin_sqrt(sums[i] / static_cast<double>(rows.count)));
  }
}

void center(const KvRows& rows, const float* means, const float* centered, const float* factors) {
  for (std::int64_t c = 0; c < rows.count; ++c) {
    float* row = rows.data + c * rows.stride;
    for (std::int64_t t = 0; t < rows.stride; t += kLanes) {
      const V x = hn::NegMulAdd(splat(means[c]), load(centered + t), load(row + t));
      store(hn::Mul(x, splat(factors[c])), row + t);
    }
  }
}

// W = carry' diag(weights) carry, by eliminating the channels from the last to the first.
void factor(const Feedback& feedback, std::int64_t dim, float least_weight) {
  const std::int64_t stride = padded(dim);
  for (std::int64_t i = dim - 1; i >= 0; --i) {
    float* row = feedback.carry + i * stride;
    const float weight = feedback.weights[i] = most(least_weight, row[i]);
    for (std::int64_t j = 0; j < i; j += kLanes)
      store(hn::Div(load(row + j), splat(weight)), row + j);
    for (std::int64_t k = 0; k < i; ++k) {
      float* other = feedback.carry + k * stride;
      const V share = splat(row[k] * weight);
      for (std::int64_t j = 0; j <= k; j += kLanes)
        store(hn::NegMulAdd(share, load(row + j), load(other + j)), other + j);
    }
    for (std::int64_t j = i; j < padded(i + 1); ++j) row[j] = j == i ? 1 : 0;
  }
}

void round_tokens(const KvRows& rows, const KvLevels& levels, const Feedback& feedback,
                  const RoundingScratch& scratch, std::uint8_t* codes, float* scales) {
  const std::int64_t dim = rows.count;
  const std::int64_t width = rows.stride;
  for (std::int64_t t = 0; t < width; t += kLanes) {
    const V rms = load(scales + t);
    const V inverse = hn::IfThenElseZero(hn::Gt(rms, splat(1e-37F)), hn::Div(splat(1), rms));
    for (float* at = rows.data + t; at < rows.data + t + dim * width; at += width)
      store(hn::Mul(load(at), inverse), at);
  }
  // The tokens as the cost sees them.
  const float* shaped = feedback.carry != nullptr ? scratch.shaped : rows.data;
  for (std::int64_t c = 0; feedback.carry != nullptr && c < dim; c += kPad) {
    const std::int64_t end = least(c + kPad, dim);
    multiply({feedback.carry + c * padded(dim), padded(dim), 1}, {rows.data, width, end, width},
             {scratch.shaped + c * width, width, end - c}, false);
  }
  with_levels(levels, [&](auto lookup) {
    for (std::int64_t t = 0; t < width; t += kLanes) {
      const V scale = search_scales(lookup, levels.bits, {rows.data + t, width, dim}, shaped + t,
                                    feedback, scratch, codes + t);
      store(hn::Mul(scale, load(scales + t)), scales + t);
    }
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
