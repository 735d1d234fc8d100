#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace spanstep::internal {

/// The CRC-32 of zlib and PNG. Pass the result so far to continue it.
std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t crc = 0);

}  // namespace spanstep::internal
