// The arithmetic of closing a page. Tokens are columns, so each lane of a vector works on a token
// of its own.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

/// The scales that a token tries, as multiples of its RMS: `rounds * kTrials` of them, spaced
/// evenly in their logarithm.
struct ScaleGrid {
  int rounds;
  float first;
  float ratio;
};

constexpr ScaleGrid kPlainScaleGrid = {2, 0.84F, 1.052F};
/// At 8 bits the error is next to nothing and the search is slowest, so there are fewer.
constexpr ScaleGrid kFineScaleGrid = {1, 0.86F, 1.1F};
/// Error feedback widens the numbers that are rounded, so these scales are larger.
constexpr ScaleGrid kFeedbackScaleGrid = {2, 0.9F, 1.045F};
/// In wide heads a trial takes longer and the trials' costs differ less, so there are fewer.
constexpr ScaleGrid kWideFeedbackScaleGrid = {1, 0.94F, 1.06F};

constexpr std::int64_t kTrialStride = kTrials * kLanes;

// The levels are symmetric, so a number's size is searched for among the positive ones, whose index
// is its rank. There are two ways to do so. In both, `edge(rank)` gives the size above which a
// number has at least that rank, and `level` gives the level of a code whose rank and sign are
// known too.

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

/// Gives the codes of the levels nearest to `x`, and those levels, by a binary search.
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

/// For each trial of a vector of tokens u, which leaves the errors e.
struct TrialSums {
  V error_error[kTrials];  ///< e' H e
  V token_error[kTrials];  ///< u' H e
};

/// Rounds a vector of tokens, times each of `factors`, channel by channel, and leaves the codes in
/// the scratch. `lower_x` is the product of L and the tokens.
///
/// With a Hessian this is GPTQ, or Babai's nearest plane: channel c is rounded after the errors of
/// the channels before it, times row c of L, have been added to it. As in GPTQ's lazy batches, the
/// errors of earlier blocks of channels come by one product, and those of its own block one by one.
template <class Levels>
TrialSums try_scales(const Levels levels, int bits, ConstFloatMatrix tokens,
                     ConstFloatMatrix lower_x, const float (&factors)[kTrials], Hessian hessian,
                     const RoundingScratch scratch) {
  const std::int64_t dim = tokens.rows;
  const FloatMatrix errors = {scratch.errors, dim, kTrialStride, kTrialStride};
  const FloatMatrix corrections = {scratch.corrections, kPad, kTrialStride, kTrialStride};
  TrialSums sums;
  unrolled<kTrials>([&](int k)
                        SPANSTEP_LAMBDA { sums.error_error[k] = sums.token_error[k] = splat(0); });
  for (std::int64_t c = 0; c < dim; ++c) {
    V original[kTrials];
    V corrected[kTrials];
    unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
      corrected[k] = original[k] = hn::Mul(load(tokens[c]), splat(factors[k]));
    });
    if (hessian.exists()) {
      const std::int64_t block = c / kPad * kPad;
      if (c == block) {
        small_product<float>(hessian.lower.row_slice(block, least(kPad, dim - block)),
                             errors.row_slice(0, block), corrections, Output::replace);
      }
      const auto add = [&](float factor, const float* trials) SPANSTEP_LAMBDA {
        unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
          corrected[k] = hn::MulAdd(splat(factor), load(trials + k * kLanes), corrected[k]);
        });
      };
      add(1, corrections[c - block]);
      for (std::int64_t j = block; j < c; ++j) add(hessian.lower[c][j], errors[j]);
    }
    VI code[kTrials];
    V level[kTrials];
    nearest(levels, bits, corrected, code, level);
    const V weight = splat(hessian.exists() ? hessian.diagonal[c] : 1);
    unrolled<kTrials>([&](int k) SPANSTEP_LAMBDA {
      store(hn::Sub(original[k], level[k]), errors[c] + k * kLanes);
      store(hn::BitCast(kF, code[k]), scratch.codes + c * kTrialStride + k * kLanes);
      const V residual = hn::Sub(corrected[k], level[k]);  // This is (L e)[c].
      const V weighted = hn::Mul(residual, weight);
      sums.error_error[k] = hn::MulAdd(weighted, residual, sums.error_error[k]);
      sums.token_error[k] = hn::MulAdd(weighted, load(lower_x[c]), sums.token_error[k]);
    });
  }
  return sums;
}

/// For a vector of tokens of unit RMS: writes the best trial's codes, and gives its scales.
///
/// A trial's scale is the one under which the error is at right angles to the token. The
/// least-squares scale would shrink every key, and with it the scores that matter most.
template <class Levels>
V search_scales(const Levels& levels, int bits, ConstFloatMatrix tokens, ConstFloatMatrix lower_x,
                Hessian hessian, const RoundingScratch& scratch, StridedRows<std::uint8_t> codes) {
  const hn::Rebind<std::uint8_t, Floats> bytes;
  V square = hn::Zero(kF);  // u' H u
  for (std::int64_t c = 0; c < tokens.rows; ++c) {
    const V x = load(lower_x[c]);
    square = hn::MulAdd(hn::Mul(x, x), splat(hessian.exists() ? hessian.diagonal[c] : 1), square);
  }
  const ScaleGrid grid = !hessian.exists()   ? (bits == 8 ? kFineScaleGrid : kPlainScaleGrid)
                         : tokens.rows <= 64 ? kFeedbackScaleGrid
                                             : kWideFeedbackScaleGrid;
  float nominal = grid.first;
  V best_cost = splat(__builtin_inff());
  V best_scale = hn::Zero(kF);
  for (int round = 0; round < grid.rounds; ++round) {
    float factors[kTrials];
    for (float& factor : factors) {
      factor = 1 / nominal;
      nominal *= grid.ratio;
    }
    const TrialSums sums = try_scales(levels, bits, tokens, lower_x, factors, hessian, scratch);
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
    for (std::int64_t c = 0; c < tokens.rows; ++c) {
      std::uint8_t* at = codes[c];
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

void round_to_dtype(FloatMatrix x, DType dtype) {
  for (float* at = x.data; at < x[x.rows]; at += kLanes) store(round_to(dtype, load(at)), at);
}

void channel_statistics(ConstFloatMatrix x, const float* mask, float* means, float* deviations) {
  const auto sum_over = [&](auto term) SPANSTEP_LAMBDA {
    V sum = hn::Zero(kF);
    for (std::int64_t t = 0; t < x.columns; t += kLanes)
      sum = hn::MulAdd(term(t), load(mask + t), sum);
    return hn::SumOfLanes(kF, sum);
  };
  const V count = sum_over([](std::int64_t) SPANSTEP_LAMBDA { return splat(1); });
  const V share = hn::Div(splat(1), hn::Max(count, splat(1)));
  for (std::int64_t c = 0; c < x.rows; ++c) {
    const V mean =
        hn::Mul(share, sum_over([&](std::int64_t t) SPANSTEP_LAMBDA { return load(x[c] + t); }));
    const auto offset = [&](std::int64_t t) SPANSTEP_LAMBDA {
      return hn::Mul(hn::Sub(load(x[c] + t), mean), load(mask + t));
    };
    // The offsets are squared in units of their total size, so that no square overflows and none
    // that matters underflows.
    const V unit =
        hn::Max(sum_over([&](std::int64_t t) SPANSTEP_LAMBDA { return hn::Abs(offset(t)); }),
                splat(1e-37F));
    const V inverse = hn::Div(splat(1), unit);
    const V squares = sum_over([&](std::int64_t t) SPANSTEP_LAMBDA {
      const V scaled = hn::Mul(offset(t), inverse);
      return hn::Mul(scaled, scaled);
    });
    means[c] = hn::GetLane(mean);
    deviations[c] = hn::GetLane(unit) * __builtin_sqrtf(hn::GetLane(hn::Mul(squares, share)));
  }
}

void token_rms(ConstFloatMatrix x, const float* offsets, const float* factors, float* out) {
  for (std::int64_t t = 0; t < x.columns; t += kLanes) {
    Wide sum;
    for (std::int64_t c = 0; c < x.rows; ++c) {
      const V offset = hn::Sub(load(x[c] + t), splat(offsets != nullptr ? offsets[c] : 0));
      sum.add_square(Wide(hn::Mul(offset, splat(factors != nullptr ? factors[c] : 1))));
    }
    double sums[kLanes];
    sum.store_to(sums);
    for (std::int64_t i = 0; i < kLanes; ++i)
      out[t + i] = static_cast<float>(__builtin_sqrt(sums[i] / static_cast<double>(x.rows)));
  }
}

void normalize_channels(FloatMatrix x, const float* means, const float* centered,
                        const float* factors) {
  for (std::int64_t c = 0; c < x.rows; ++c) {
    for (std::int64_t t = 0; t < x.columns; t += kLanes) {
      const V offset = hn::NegMulAdd(splat(means[c]), load(centered + t), load(x[c] + t));
      store(hn::Mul(offset, splat(factors[c])), x[c] + t);
    }
  }
}

// Cholesky's elimination without square roots, from the last channel to the first.
void factor_hessian(Hessian hessian, float floor) {
  const FloatMatrix h = hessian.lower;
  for (std::int64_t i = h.rows - 1; i >= 0; --i) {
    const float pivot = hessian.diagonal[i] = most(floor, h[i][i]);
    for (std::int64_t j = 0; j < i; j += kLanes)
      store(hn::Div(load(h[i] + j), splat(pivot)), h[i] + j);
    for (std::int64_t k = 0; k < i; ++k) {
      const V share = splat(h[i][k] * pivot);
      for (std::int64_t j = 0; j <= k; j += kLanes)
        store(hn::NegMulAdd(share, load(h[i] + j), load(h[k] + j)), h[k] + j);
    }
    for (std::int64_t j = i; j < padded(i + 1); ++j) h[i][j] = j == i ? 1 : 0;
  }
}

void round_tokens(FloatMatrix x, const KvLevels& levels, Hessian hessian,
                  const RoundingScratch& scratch, StridedRows<std::uint8_t> codes, float* scales) {
  SPANSTEP_ASSERT(x.stride == x.columns && x.columns % kPad == 0 && codes.stride >= x.columns);
  SPANSTEP_ASSERT(!hessian.exists() || (hessian.lower.rows == x.rows && is_padded(hessian.lower)));
  for (std::int64_t t = 0; t < x.columns; t += kLanes) {
    const V rms = load(scales + t);
    const V inverse = hn::IfThenElseZero(hn::Gt(rms, splat(1e-37F)), hn::Div(splat(1), rms));
    for (std::int64_t c = 0; c < x.rows; ++c) store(hn::Mul(load(x[c] + t), inverse), x[c] + t);
  }
  // L x, a block of the triangle's rows at a time.
  const FloatMatrix lower_x = {hessian.exists() ? scratch.lower_x : x.data, x.rows, x.columns,
                               x.stride};
  for (std::int64_t c = 0; hessian.exists() && c < x.rows; c += kPad) {
    const std::int64_t count = least(kPad, x.rows - c);
    small_product<float>(hessian.lower.row_slice(c, count), x.row_slice(0, c + count),
                         lower_x.row_slice(c, count), Output::replace);
  }
  with_levels(levels, [&](auto lookup) {
    for (std::int64_t t = 0; t < x.columns; t += kLanes) {
      const V scale = search_scales(lookup, levels.bits, x.column_slice(t, kLanes),
                                    lower_x.column_slice(t, kLanes), hessian, scratch,
                                    codes.column_slice(t, kLanes));
      store(hn::Mul(scale, load(scales + t)), scales + t);
    }
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
