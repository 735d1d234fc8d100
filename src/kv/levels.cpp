#include "kv/levels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "exec/float_mode.h"

namespace spanstep::internal::kv {
namespace {

using kernels::KvLevels;

KvLevels with_edges(KvLevels levels) {
  const int half = 1 << (levels.bits - 1);
  for (int i = 0; i < half; ++i)
    levels.edges[i] = (levels.table[half + i - 1] + levels.table[half + i]) / 2;
  return levels;
}

/// 1024 t (t^4 + slope / 4096), as the kernels compute it from the high halves of 16-bit products.
int curve_multiple(int code, int bits, int slope) {
  const int t = ((2 * code + 1) << (15 - bits)) - 32768;
  const int square = t * t >> 16;
  return t * ((square * square >> 16) + slope) >> 17;
}

}  // namespace

KvLevels curve_levels(std::int64_t bits) {
  // Fitted to Gaussian tokens under the encoder's choice among scales.
  static constexpr std::array kBends = {0.0F, 0.7F, 1.0F, 1.0F, 1.0F, 1.1F, 1.3F, 1.55F};
  const FloatMode mode;
  KvLevels levels = {.bits = static_cast<int>(bits), .bend = kBends[bits - 1]};
  const int count = 1 << bits;
  const auto curve = [&](int code) {
    const float t = static_cast<float>(2 * code + 1) / static_cast<float>(count) - 1;
    return t * (2 + levels.bend * (t * t) * (t * t));
  };
  const bool in_bytes = count <= std::ssize(levels.biased_multiples);
  levels.unit = in_bytes ? curve(count - 1) / KvLevels::kByteBias : levels.bend / 1024;
  if (!in_bytes) levels.slope = static_cast<std::int16_t>(std::lrint(8192 / levels.bend));
  for (int code = 0; code < count; ++code) {
    const auto multiple = in_bytes ? std::lrint(curve(code) / levels.unit)
                                   : curve_multiple(code, levels.bits, levels.slope);
    if (in_bytes)
      levels.biased_multiples[code] = static_cast<std::uint8_t>(multiple + KvLevels::kByteBias);
    levels.table[code] = static_cast<float>(multiple) * levels.unit;
  }
  return with_edges(levels);
}

KvLevels stored_levels(std::span<const float> table) {
  KvLevels levels = {.bits = std::countr_zero(table.size())};
  const KvLevels curve = curve_levels(levels.bits);
  if (std::equal(table.begin(), table.end(), curve.table)) return curve;
  std::ranges::copy(table, levels.table);
  return with_edges(levels);
}

}  // namespace spanstep::internal::kv
