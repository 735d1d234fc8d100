#include "kv/page_codec.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace spanstep::internal::kv {
namespace {

using kernels::kLutMargin;

/// A channel's scale is stored as four times its base-2 logarithm.
float channel_scale(std::int8_t code) {
  static constexpr std::array kQuarters = {1.0F, 1.18920712F, 1.41421356F, 1.68179283F};
  return kQuarters[code & 3] * std::bit_cast<float>((127 + (code >> 2)) << 23);
}

/// The levels with the least squared error on a standard Gaussian (Lloyd and Max).
std::array<Float16, kernels::kMaxLevels> gaussian_table(int bits) {
  const int count = 1 << (bits - 1);
  const auto tail = [](double x) { return std::erfc(x / std::numbers::sqrt2) / 2; };
  const auto density = [](double x) {
    return std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  };
  // The positive half. It starts at the quantiles of a Gaussian of variance 3, where many levels
  // end.
  std::array<double, kernels::kMaxLevels / 2> levels = {};
  for (int i = 0; i < count; ++i) {
    double x = 0;
    for (int round = 0; round < 12; ++round)
      x += (tail(x) - (count - i - 0.5) / (2 * count)) / density(x);
    levels[i] = std::numbers::sqrt3 * x;
  }
  for (int round = 0; round < 40; ++round) {
    for (int i = 0; i < count; ++i) {
      const double low = i == 0 ? 0 : (levels[i - 1] + levels[i]) / 2;
      const double high = i + 1 == count ? 30 : (levels[i] + levels[i + 1]) / 2;
      levels[i] = (density(low) - density(high)) / (tail(low) - tail(high));
    }
  }
  std::array<Float16, kernels::kMaxLevels> table = {};
  for (int i = 0; i < count; ++i) {
    table[count + i] = to_f16(static_cast<float>(levels[i]));
    table[count - 1 - i] = to_f16(static_cast<float>(-levels[i]));
  }
  return table;
}

}  // namespace

PageCodec::Scratch::Scratch(Arena& arena, const PageCodec& codec)
    : channels(arena.take<float>(codec.dim_ * codec.width() + kLutMargin)),
      other(arena.take<float>(codec.dim_ * codec.width() + kLutMargin)),
      codes(arena.take<std::uint8_t>(codec.dim_ * codec.width() + kLutMargin + codec.dim_)),
      dots{arena.take<float>(codec.width()), arena.take<float>(codec.width())},
      statistics(arena, codec.dim_, codec.width()) {}

PageCodec::PageCodec(const Kernels& tables, Side side, std::int64_t dim, std::int64_t tokens,
                     std::int64_t bits)
    : kernels_(tables), side_(side), dim_(dim), tokens_(tokens), bits_(static_cast<int>(bits)) {
  set_table(gaussian_table(bits_));
}

void PageCodec::set_table(std::span<const Float16> table) {
  for (int i = 0; i < 1 << bits_; ++i) levels_[i] = to_float(halves_[i] = table[i]);
}

kernels::Coded PageCodec::coded(const std::byte* page) const {
  return {page, row_words(), rows(), length(), bits_, levels_.data(), &halves_[0].bits};
}

// After the rotation every channel gets the same noise, which its scale then multiplies. The sum of
// the squared errors is least with scales that go as the square root of the deviations.
void PageCodec::normalize_channels(const Scratch& scratch, std::int64_t first,
                                   std::byte* page) const {
  auto* means = reinterpret_cast<BFloat16*>(page + means_start());
  auto* scales = reinterpret_cast<std::int8_t*>(page + scales_start());
  const Statistics& s = scratch.statistics;
  for (std::int64_t c = 0; c < dim_; ++c) {
    const auto [mean, deviation] =
        kernels_.lut.spread(scratch.channels + c * width() + first, tokens_ - first);
    means[c] = to_bf16(mean);
    const float spread = std::hypot(deviation, mean - to_float(means[c]));
    scales[c] =
        static_cast<std::int8_t>(std::lrint(std::clamp(2 * std::log2(spread), -128.0F, 127.0F)));
    s.means[c] = -to_float(means[c]);
    s.channel_scales[c] = 1 / channel_scale(scales[c]);
  }
  kernels_.pages.adjust_rows(scratch.channels, dim_, width(), nullptr, s.means);
  kernels_.pages.adjust_rows(scratch.channels, dim_, width(), s.channel_scales, nullptr);
}

void PageCodec::encode(const Scratch& scratch, std::int64_t first, std::byte* page) const {
  const kernels::PageKernels& k = kernels_.pages;
  float* x = scratch.channels;
  const auto [squares, overlaps] = scratch.dots;
  normalize_channels(scratch, first, page);
  for (std::int64_t c = 0; c < dim_; ++c) {
    std::fill_n(x + c * width(), first, 0.0F);
    std::fill_n(x + c * width() + tokens_, width() - tokens_, 0.0F);
  }
  k.rotate(x, dim_, width(), false);

  float* inverse_rms = scratch.statistics.token_scales;
  k.column_dots(x, x, dim_, width(), squares);
  for (std::int64_t t = 0; t < width(); ++t) {
    inverse_rms[t] = squares[t] > 1e-30F ? std::sqrt(static_cast<float>(dim_) / squares[t]) : 0;
  }
  k.scale_columns(x, dim_, width(), inverse_rms);
  kernels_.lut.encode(x, dim_ * width(), levels_.data(), 1 << bits_, scratch.codes);

  // The scale under which a token's error is at right angles to it. The least-squares scale would
  // shrink every token, and with it the scores of the keys that match a query best.
  kernels_.lut.decode(scratch.codes, 0, levels_.data(), 1 << bits_, scratch.other, 0, 1,
                      dim_ * width());
  k.column_dots(x, scratch.other, dim_, width(), overlaps);
  auto* token_scales = reinterpret_cast<BFloat16*>(page + tokens_start());
  for (std::int64_t t = 0; t < tokens_; ++t) {
    token_scales[t] =
        to_bf16(overlaps[t] > 0 ? static_cast<float>(dim_) / overlaps[t] / inverse_rms[t] : 0);
  }

  std::uint8_t* token = scratch.codes + dim_ * width();
  for (std::int64_t row = 0; row < rows(); ++row) {
    for (std::int64_t c = 0; side_ == kValues && c < dim_; ++c)
      token[c] = scratch.codes[c * width() + row];
    k.pack(side_ == kKeys ? scratch.codes + row * width() : token, length(), bits_,
           reinterpret_cast<std::uint32_t*>(page) + row * row_words());
  }
}

void PageCodec::decode(const std::byte* page, const Scratch& scratch) const {
  const kernels::PageKernels& k = kernels_.pages;
  const Statistics& s = scratch.statistics;
  read_statistics(page, s);
  k.expand(coded(page), side_ == kKeys ? scratch.channels : scratch.other,
           side_ == kKeys ? width() : dim_);
  if (side_ == kValues) {
    kernels_.memory.copy({scratch.other, DType::f32, dim_},
                         {scratch.channels, DType::f32, 1, width()}, tokens_, dim_);
  }
  k.scale_columns(scratch.channels, dim_, width(), s.token_scales);
  k.rotate(scratch.channels, dim_, width(), true);
  k.adjust_rows(scratch.channels, dim_, width(), s.channel_scales, s.means);
}

void PageCodec::read_statistics(const std::byte* page, const Statistics& out) const {
  auto* bytes = const_cast<std::byte*>(page);
  kernels_.memory.copy({bytes + tokens_start(), DType::bf16}, {out.token_scales}, 1, tokens_);
  kernels_.memory.copy({bytes + means_start(), DType::bf16}, {out.means}, 1, dim_);
  const auto* scales = reinterpret_cast<const std::int8_t*>(page + scales_start());
  for (std::int64_t c = 0; c < dim_; ++c) out.channel_scales[c] = channel_scale(scales[c]);
}

bool PageCodec::is_sound(const std::byte* page) const {
  const kernels::Lines numbers = {const_cast<std::byte*>(page) + tokens_start(), DType::bf16};
  return std::isfinite(kernels_.memory.sum_squares(numbers, 1, tokens_ + dim_));
}

}  // namespace spanstep::internal::kv
