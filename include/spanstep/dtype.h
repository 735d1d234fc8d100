// Element types, with scalar conversions for hosts that have no half-precision type of their own.
#pragma once

#include <bit>
#include <cstdint>

namespace spanstep {

/// i8 is only for an optimizer's state.
enum class DType : std::int32_t { f32 = 0, bf16 = 1, f16 = 2, f64 = 3, i8 = 4 };

/// Bytes per element.
constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
      return 8;
    case DType::f32:
      return 4;
    case DType::i8:
      return 1;
    case DType::bf16:
    case DType::f16:
      break;
  }
  return 2;
}

struct BFloat16 {
  std::uint16_t bits = 0;
  friend bool operator==(BFloat16, BFloat16) = default;
};

/// IEEE 754 binary16.
struct Float16 {
  std::uint16_t bits = 0;
  friend bool operator==(Float16, Float16) = default;
};

/// Specialize this to make views over a host's own half-precision types.
template <class T>
struct DTypeOf {};
template <>
struct DTypeOf<float> {
  static constexpr DType value = DType::f32;
};
template <>
struct DTypeOf<double> {
  static constexpr DType value = DType::f64;
};
template <>
struct DTypeOf<BFloat16> {
  static constexpr DType value = DType::bf16;
};
template <>
struct DTypeOf<Float16> {
  static constexpr DType value = DType::f16;
};

constexpr float to_float(BFloat16 x) { return std::bit_cast<float>(std::uint32_t{x.bits} << 16); }

constexpr float to_float(Float16 x) {
  const std::uint32_t sign = (x.bits & 0x8000U) << 16;
  const std::uint32_t magnitude = x.bits & 0x7FFFU;
  if (magnitude < 0x400) {
    const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
    return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(subnormal));
  }
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

/// Rounds to nearest, ties to even.
constexpr BFloat16 to_bf16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const bool nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  const std::uint32_t rounded = nan ? bits | 0x400000U : bits + 0x7FFFU + ((bits >> 16) & 1U);
  return {static_cast<std::uint16_t>(rounded >> 16)};
}

/// Rounds to nearest, ties to even; magnitudes from 65520 on become infinite.
constexpr Float16 to_f16(float x) {
  const auto bits = std::bit_cast<std::uint32_t>(x);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  const std::uint32_t exponent = magnitude >> 23;
  std::uint32_t half = 0;
  if (exponent >= 127 + 16) {
    half = magnitude > 0x7F800000U ? 0x7E00 : 0x7C00;
  } else if (exponent >= 127 - 25) {
    const bool normal = exponent >= 127 - 14;
    const std::uint32_t wide =
        normal ? magnitude - ((127U - 15U) << 23) : (magnitude & 0x7FFFFFU) | 0x800000U;
    const std::uint32_t dropped = normal ? 13 : 126 - exponent;
    half = (wide + (1U << (dropped - 1)) - 1 + ((wide >> dropped) & 1U)) >> dropped;
  }
  return {static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | half)};
}

}  // namespace spanstep
