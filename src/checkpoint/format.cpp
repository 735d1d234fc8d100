#include "checkpoint/format.h"

#include "base/crc32.h"

namespace spanstep::internal::checkpoint {

Checksum::Checksum(const safetensors::Header& header) {
  for (const char* key : {kGroupsKey, kParamsKey, kOptionsKey}) {
    crc_ = crc32(std::as_bytes(std::span(header.metadata.at(key))), crc_);
  }
}

void Checksum::add(std::string_view name, std::uint32_t crc) {
  crc_ = crc32(std::as_bytes(std::span(&crc, 1)), crc32(std::as_bytes(std::span(name)), crc_));
}

std::string Checksum::digits() const {
  std::string result;
  for (int shift = 28; shift >= 0; shift -= 4) result += "0123456789abcdef"[crc_ >> shift & 15];
  return result;
}

}  // namespace spanstep::internal::checkpoint
