#include "kv/encoder.h"

#include <cmath>

#include "kv/scratch.h"

namespace spanstep::internal::kv {
namespace {

using kernels::kPad;
using kernels::Outlier;
using kernels::PackedHead;

// A channel's scale is a power of its deviation. After the rotation every channel gets the same
// noise, which its scale then multiplies, so the squared error is least at a power of 1/2. It is a
// little higher because some models' queries magnify quiet channels. Perfect error feedback would
// move the best power to 1.
constexpr float kPlainPower = 0.6F;
constexpr float kFeedbackPower = 0.75F;

// Later queries are not quite like those that were observed. So the Hessian keeps only this share
// of the covariance between two channels, and is damped by this share of its mean diagonal.
constexpr double kCovarianceShare = 0.6;
constexpr float kDamping = 0.02F;

/// What a standard deviation of the scores counts for in the choice of the outlier.
constexpr double kScoreWeight = 4;

constexpr std::uint16_t kSignBit = 0x8000;

}  // namespace

Encoder::Encoder(Arena& arena, const PageFormat& format, const QueryStatistics& queries,
                 std::int64_t most_tokens)
    : format_(format),
      queries_(queries),
      width_(padded(most_tokens)),
      inputs_{take_matrix(arena, format.dims[kKeys], width_),
              take_matrix(arena, format.dims[kValues], width_)},
      means_(arena.take<float>(format.widest())),
      deviations_(arena.take<float>(format.widest())),
      inverse_scales_(arena.take<float>(format.widest())),
      token_mask_(arena.take<float>(width_)),
      per_token_{arena.take<float>(width_), arena.take<float>(width_), arena.take<float>(width_)},
      codes_(arena.take<std::uint8_t>(format.widest() * width_)) {
  const std::int64_t hessian_dim = queries.count() > 0 ? format.dims[kKeys] : 0;
  const std::int64_t trials = kernels::kTrials * kPad;
  hessian_ = {take_matrix(arena, hessian_dim, hessian_dim), arena.take<float>(hessian_dim)};
  rounding_ = {.lower_x = arena.take<float>(hessian_dim * width_),
               .errors = arena.take<float>(format.widest() * trials),
               .codes = arena.take<float>(format.widest() * trials),
               .corrections = arena.take<float>(kPad * trials)};
}

void Encoder::encode(const Page& page, std::int64_t head) const {
  const std::int64_t outlier = find_outlier(head, page.tokens.count());
  for (const Side side : kSides) encode_side(format_.packed_head(page, head, side), head, outlier);
}

void Encoder::encode_side(const PackedHead& packed, std::int64_t head, std::int64_t outlier) const {
  const kernels::KvKernels& kv = format_.kv;
  const FloatMatrix x = input(packed.is_keys ? kKeys : kValues);
  const bool has_feedback = packed.is_keys && queries_.count() > 0;
  fit_channels(packed, x, outlier, has_feedback ? kFeedbackPower : kPlainPower);
  store_outlier(packed, x, outlier);

  // A token's error goes with its size. So one that is nearer to zero than to the means, as further
  // sinks are, is not centered.
  const auto [scales, distances_to_zero, centered] = per_token_;
  kv.token_rms(x, means_, inverse_scales_, scales);
  kv.token_rms(x, nullptr, inverse_scales_, distances_to_zero);
  for (std::int64_t t = 0; t < width_; ++t) {
    centered[t] = distances_to_zero[t] < scales[t] ? 0 : 1;
    scales[t] = t == outlier ? 0 : std::min(scales[t], distances_to_zero[t]);
  }
  kv.normalize_channels(x, means_, centered, inverse_scales_);
  kv.rotate_columns(x);

  const kernels::StridedRows<std::uint8_t> codes = {codes_, x.rows, x.columns, x.stride};
  kv.round_tokens(x, *packed.levels, has_feedback ? build_hessian(head) : kernels::Hessian(),
                  rounding_, codes, scales);
  for (std::int64_t t = 0; t < packed.tokens; ++t)
    packed.token_scales[t] = to_bf16(scales[t]).bits | (centered[t] > 0 ? 0 : kSignBit);
  kv.pack(codes, packed);
}

void Encoder::measure_channels(ConstFloatMatrix x, std::int64_t tokens,
                               std::int64_t left_out) const {
  for (std::int64_t t = 0; t < width_; ++t) token_mask_[t] = t < tokens && t != left_out ? 1 : 0;
  format_.kv.channel_statistics(x, token_mask_, means_, deviations_);
}

// A sink's key is far from the others, its value is small, and the mean query scores it highly.
// The three are added as the logarithms of factors in its odds. Scores are measured in their own
// standard deviation, as the scale that attention will give them is not known.
std::int64_t Encoder::find_outlier(std::int64_t head, std::int64_t tokens) const {
  const FloatMatrix keys = input(kKeys);
  const auto [key_distances, value_sizes, scores] = per_token_;
  measure_channels(keys, tokens, -1);
  double variance = 0;  // Of the scores, times the count of queries, if channels were independent.
  for (std::int64_t c = 0; c < keys.rows; ++c) {
    if (queries_.count() > 0)
      variance += double{deviations_[c]} * deviations_[c] * queries_.products(head, c)[c];
    inverse_scales_[c] = deviations_[c] > 0 ? 1 / deviations_[c] : 0;
  }
  format_.kv.token_rms(keys, means_, inverse_scales_, key_distances);
  format_.kv.token_rms(input(kValues), nullptr, nullptr, value_sizes);
  double per_score = 0;
  if (variance > 0) {
    per_score = kScoreWeight / std::sqrt(variance * static_cast<double>(queries_.count()));
    format_.kv.multiply({queries_.sums(head), 1, keys.rows, keys.rows},
                        {keys.data, keys.rows, tokens, keys.stride}, DType::f32,
                        {scores, 1, tokens, width_}, kernels::Output::replace);
  }
  // A hundredth of the values' mean square, below which a smaller value gains little.
  double floor = std::numeric_limits<double>::min();
  for (std::int64_t t = 0; t < tokens; ++t)
    floor += 0.01 * value_sizes[t] * value_sizes[t] / static_cast<double>(tokens);
  std::int64_t best = 0;
  double best_log_odds = -std::numeric_limits<double>::infinity();
  for (std::int64_t t = 0; t < tokens; ++t) {
    const double log_odds = 2 * std::log(key_distances[t]) -
                            std::log(double{value_sizes[t]} * value_sizes[t] + floor) +
                            (per_score > 0 ? scores[t] * per_score : 0);
    if (log_odds > best_log_odds) {
      best = t;
      best_log_odds = log_odds;
    }
  }
  return best;
}

void Encoder::fit_channels(const PackedHead& packed, ConstFloatMatrix x, std::int64_t outlier,
                           float power) const {
  measure_channels(x, packed.tokens, outlier);
  for (std::int64_t c = 0; c < packed.dim; ++c) {
    const BFloat16 stored_mean = to_bf16(means_[c]);
    const float deviation = std::hypot(deviations_[c], means_[c] - to_float(stored_mean));
    packed.means[c] = stored_mean.bits;
    packed.channel_scales[c] = channel_code(std::pow(deviation, power));
    means_[c] = to_float(stored_mean);
    inverse_scales_[c] = 1 / channel_scale(packed.channel_scales[c]);
  }
}

// It tries f16 and bf16, each with and without the means, and keeps what errs least. So a token
// that came in 16 bits is kept as it came, and one in float32 spends no bits on a large mean.
void Encoder::store_outlier(const PackedHead& packed, ConstFloatMatrix x,
                            std::int64_t outlier) const {
  // Gives the squared error.
  const auto store = [&](std::uint16_t flags) {
    const bool is_f16 = (flags & Outlier::kF16) != 0;
    double error = 0;
    for (std::int64_t c = 0; c < packed.dim; ++c) {
      const float value = x[c][outlier];
      const float mean = (flags & Outlier::kCentered) != 0 ? means_[c] : 0;
      const std::uint16_t bits = is_f16 ? to_f16(value - mean).bits : to_bf16(value - mean).bits;
      const float kept = mean + (is_f16 ? to_float(Float16{bits}) : to_float(BFloat16{bits}));
      packed.outlier_numbers[c] = bits;
      const double miss = double{kept - value} * inverse_scales_[c];
      error += miss * miss;
    }
    *packed.outlier = {static_cast<std::uint16_t>(outlier), flags};
    return error;
  };
  std::uint16_t best = Outlier::kPresent;
  double least_error = store(best);
  for (const int more : {+Outlier::kF16, +Outlier::kCentered, Outlier::kF16 | Outlier::kCentered}) {
    const auto flags = static_cast<std::uint16_t>(Outlier::kPresent | more);
    if (const double error = store(flags); error < least_error) {
      best = flags;
      least_error = error;
    }
  }
  store(best);
}

// An error e in a rotated key changes a score by q' S R' e, where S holds the channels' scales. Its
// mean square is e' H e, with H = R S C S R' and C the mean of q q'. H is scaled to a mean diagonal
// of 1.
kernels::Hessian Encoder::build_hessian(std::int64_t head) const {
  const std::int64_t dim = format_.dims[kKeys];
  double trace = 0;
  for (std::int64_t i = 0; i < dim; ++i)
    trace += queries_.products(head, i)[i] / (double{inverse_scales_[i]} * inverse_scales_[i]);
  if (trace <= 0) return {};

  float* scales = hessian_.diagonal;  // That array is free until H is factored.
  for (std::int64_t i = 0; i < dim; ++i) scales[i] = 1 / inverse_scales_[i];
  const FloatMatrix h = hessian_.lower;
  const float* sums = queries_.sums(head);
  for (std::int64_t i = 0; i < dim; ++i) {
    const float* products = queries_.products(head, i);
    const double row_scale = scales[i] * static_cast<double>(dim) / trace;
    // A product is a covariance plus a product of means, and only the covariance is to shrink.
    const double mean = (1 - kCovarianceShare) * sums[i] / static_cast<double>(queries_.count());
    for (std::int64_t j = 0; j < i; ++j) {
      const double shrunk = kCovarianceShare * products[j] + mean * sums[j];
      h[i][j] = h[j][i] = static_cast<float>(shrunk * row_scale * scales[j]);
    }
    h[i][i] = static_cast<float>(products[i] * row_scale * scales[i]) + kDamping;
  }
  format_.kv.rotate_rows(h);
  format_.kv.rotate_columns(h);
  format_.kv.factor_hessian(hessian_, kDamping / 2);
  return hessian_;
}

}  // namespace spanstep::internal::kv
