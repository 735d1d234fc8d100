#include "base/crc32.h"

#include <array>

namespace spanstep::internal {
namespace {

constexpr std::size_t kStride = 16;

/// kTables[k][b] is the effect of byte b followed by k zeros.
constexpr auto kTables = [] {
  std::array<std::array<std::uint32_t, 256>, kStride> tables = {};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xEDB88320);
      table[byte] = crc;
    }
  }
  return tables;
}();

}  // namespace

std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t crc) {
  const auto* next = reinterpret_cast<const std::uint8_t*>(bytes.data());
  std::size_t left = bytes.size();
  crc = ~crc;
  for (; left >= kStride; left -= kStride, next += kStride) {
    // The bytes that do not meet the running value come first, and so off its chain.
    std::uint32_t sum = 0;
#pragma GCC unroll 12
    for (std::size_t i = 4; i < kStride; ++i) sum ^= kTables[kStride - 1 - i][next[i]];
#pragma GCC unroll 4
    for (std::size_t i = 0; i < 4; ++i)
      sum ^= kTables[kStride - 1 - i][(next[i] ^ crc >> 8 * i) & 0xFF];
    crc = sum;
  }
  for (; left > 0; --left) crc = (crc >> 8) ^ kTables[0][(crc ^ *next++) & 0xFF];
  return ~crc;
}

}  // namespace spanstep::internal
