#include "kv/encoder.h"

#include <cmath>

namespace spanstep::internal::kv {
namespace {

using kernels::kPad;
using kernels::KvLane;
using kernels::KvRows;
using kernels::Outstanding;

// A channel's scale is a power of its deviation. After the rotation every channel gets the same
// noise, which its scale then multiplies, so the squared error is least at 1/2. It is a little
// higher because some models' queries magnify quiet channels. Perfect feedback would move it to 1.
constexpr float kPlainPower = 0.6F;
constexpr float kFeedbackPower = 0.75F;

// Later queries are not quite like those that were observed. So only this share of the covariance
// between two channels is believed, and every direction gets this share of the mean cost.
constexpr double kBelieved = 0.6;
constexpr float kDamping = 0.02F;

/// What a deviation of the scores counts for in the choice of the outstanding token.
constexpr double kScoreWeight = 4;

constexpr std::uint16_t kSignBit = 0x8000;

}  // namespace

Encoder::Encoder(Arena& arena, const PageFormat& format, const QueryStatistics& queries,
                 std::int64_t most_tokens)
    : format_(format),
      queries_(queries),
      width_(padded(most_tokens)),
      inputs_{arena.take<float>(format.dims[kKeys] * width_),
              arena.take<float>(format.dims[kValues] * width_)},
      means_(arena.take<float>(format.widest())),
      factors_(arena.take<float>(format.widest())),
      per_token_{arena.take<float>(width_), arena.take<float>(width_), arena.take<float>(width_)},
      codes_(arena.take<std::uint8_t>(format.widest() * width_)) {
  const std::int64_t dim = queries.count > 0 ? format.dims[kKeys] : 0;
  const std::int64_t trials = kernels::kTrials * kPad;
  feedback_ = {arena.take<float>(dim * padded(dim) + kPad), arena.take<float>(dim)};
  rounding_ = {arena.take<float>(dim * width_), arena.take<float>(format.widest() * trials),
               arena.take<float>(format.widest() * trials), arena.take<float>(kPad * trials)};
}

void Encoder::spread_channels(const KvRows& x, std::int64_t tokens, std::int64_t left_out) const {
  float* weights = per_token_[0];
  for (std::int64_t t = 0; t < width_; ++t) weights[t] = t < tokens && t != left_out ? 1 : 0;
  format_.kv.row_spreads(x, weights, means_, factors_);
}

// A sink's key is far from the others, its value is small, and the mean query scores it highly.
// The three count as the logarithms of factors in its odds. Scores count by their deviation, as
// the scale that attention will give them is not known.
std::int64_t Encoder::find_outstanding(std::int64_t head, std::int64_t tokens) const {
  const KvRows keys = input(kKeys);
  const auto [distances, sizes, scores] = per_token_;
  spread_channels(keys, tokens, -1);
  double variance = 0;  // Of the scores, times the count of queries, if channels were independent.
  for (std::int64_t c = 0; c < keys.count; ++c) {
    if (queries_.count > 0)
      variance += double{factors_[c]} * factors_[c] * queries_.row(head, c)[c];
    factors_[c] = factors_[c] > 0 ? 1 / factors_[c] : 0;
  }
  format_.kv.column_rms(keys, means_, factors_, distances);
  format_.kv.column_rms(input(kValues), nullptr, nullptr, sizes);
  double per_score = 0;
  if (variance > 0) {
    per_score = kScoreWeight / std::sqrt(variance * static_cast<double>(queries_.count));
    format_.kv.multiply({queries_.sums(head), 0, 1}, {keys.data, width_, keys.count, tokens},
                        {scores, 0, 1}, false);
  }
  double small = std::numeric_limits<double>::min();
  for (std::int64_t t = 0; t < tokens; ++t)
    small += 0.01 * sizes[t] * sizes[t] / static_cast<double>(tokens);
  std::int64_t best = 0;
  double best_odds = -std::numeric_limits<double>::infinity();
  for (std::int64_t t = 0; t < tokens; ++t) {
    const double odds = 2 * std::log(distances[t]) - std::log(double{sizes[t]} * sizes[t] + small) +
                        (per_score > 0 ? scores[t] * per_score : 0);
    if (odds > best_odds) {
      best = t;
      best_odds = odds;
    }
  }
  return best;
}

void Encoder::fit_channels(const KvLane& lane, const KvRows& x, std::int64_t outstanding,
                           float power) const {
  spread_channels(x, lane.tokens, outstanding);
  for (std::int64_t c = 0; c < lane.dim; ++c) {
    const float mean = means_[c];
    const float deviation = factors_[c];
    lane.means[c] = to_bf16(mean).bits;
    means_[c] = to_float(to_bf16(mean));
    lane.channel_scales[c] = channel_code(std::pow(std::hypot(deviation, mean - means_[c]), power));
    factors_[c] = 1 / channel_scale(lane.channel_scales[c]);
  }
}

// Of the four forms, the one that errs least. So a token that came in 16 bits is kept as it came,
// and one in float32 does not spend its bits on a large mean.
void Encoder::keep_outstanding(const KvLane& lane, const KvRows& x, std::int64_t token) const {
  const auto write = [&](std::uint16_t form) {
    const bool is_f16 = (form & Outstanding::kF16) != 0;
    double error = 0;
    for (std::int64_t c = 0; c < lane.dim; ++c) {
      const float value = x.data[c * width_ + token];
      const float mean = (form & Outstanding::kCentered) != 0 ? means_[c] : 0;
      const std::uint16_t bits = is_f16 ? to_f16(value - mean).bits : to_bf16(value - mean).bits;
      const float kept = mean + (is_f16 ? to_float(Float16{bits}) : to_float(BFloat16{bits}));
      lane.outstanding_numbers[c] = bits;
      const double miss = double{kept - value} * factors_[c];
      error += miss * miss;
    }
    *lane.outstanding = {static_cast<std::uint16_t>(token), form};
    return error;
  };
  std::uint16_t best = Outstanding::kPresent;
  double least_error = write(best);
  for (const int more :
       {+Outstanding::kF16, +Outstanding::kCentered, Outstanding::kF16 | Outstanding::kCentered}) {
    const auto form = static_cast<std::uint16_t>(Outstanding::kPresent | more);
    if (const double error = write(form); error < least_error) {
      best = form;
      least_error = error;
    }
  }
  write(best);
}

// An error e in the rotated key changes a score by q' S R' e, so it costs e' (R S C S R') e, where
// C is the mean of q q' and S holds the channels' scales.
kernels::Feedback Encoder::weigh_errors(std::int64_t head) const {
  const std::int64_t dim = format_.dims[kKeys];
  const KvRows cost = {feedback_.carry, padded(dim), dim};
  double trace = 0;
  for (std::int64_t i = 0; i < dim; ++i)
    trace += queries_.row(head, i)[i] / (double{factors_[i]} * factors_[i]);
  if (trace <= 0) return {};
  float* scales = feedback_.weights;
  for (std::int64_t i = 0; i < dim; ++i) scales[i] = 1 / factors_[i];
  const float* sums = queries_.sums(head);
  for (std::int64_t i = 0; i < dim; ++i) {
    const float* products = queries_.row(head, i);
    const double scale = scales[i] * static_cast<double>(dim) / trace;
    const double of_mean = (1 - kBelieved) * sums[i] / static_cast<double>(queries_.count);
    float* row = cost.data + i * cost.stride;
    for (std::int64_t j = 0; j < i; ++j) {
      row[j] = cost.data[j * cost.stride + i] =
          static_cast<float>((kBelieved * products[j] + of_mean * sums[j]) * scale * scales[j]);
    }
    row[i] = static_cast<float>(products[i] * scale * scales[i]) + kDamping;
  }
  format_.kv.rotate_rows(cost, dim, false);
  format_.kv.rotate_columns(cost, false);
  format_.kv.factor(feedback_, dim, kDamping / 2);
  return feedback_;
}

void Encoder::encode_lane(const KvLane& lane, std::int64_t head, std::int64_t outstanding) const {
  const kernels::KvKernels& k = format_.kv;
  const KvRows x = input(lane.is_keys ? kKeys : kValues);
  const bool informed = lane.is_keys && queries_.count > 0;
  fit_channels(lane, x, outstanding, informed ? kFeedbackPower : kPlainPower);
  keep_outstanding(lane, x, outstanding);

  // A token's error goes with its size. Further sinks are nearer to zero than to the means.
  const auto [scales, from_zero, centered] = per_token_;
  k.column_rms(x, means_, factors_, scales);
  k.column_rms(x, nullptr, factors_, from_zero);
  for (std::int64_t t = 0; t < width_; ++t) {
    centered[t] = from_zero[t] < scales[t] ? 0 : 1;
    scales[t] = t == outstanding ? 0 : std::min(scales[t], from_zero[t]);
  }
  k.center(x, means_, centered, factors_);
  k.rotate_columns(x, false);
  k.round_tokens(x, *lane.levels, informed ? weigh_errors(head) : kernels::Feedback(), rounding_,
                 codes_, scales);
  for (std::int64_t t = 0; t < lane.tokens; ++t)
    lane.token_scales[t] = to_bf16(scales[t]).bits | (centered[t] > 0 ? 0 : kSignBit);
  k.pack(codes_, width_, lane);
}

void Encoder::encode(const Page& page, std::int64_t head) const {
  const std::int64_t outstanding = find_outstanding(head, page.tokens.count());
  for (const Side side : kSides) encode_lane(format_.lane(page, head, side), head, outstanding);
}

}  // namespace spanstep::internal::kv
