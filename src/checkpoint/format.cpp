#include "checkpoint/format.h"

#include "base/crc32.h"
#include "exec/views.h"

namespace spanstep::internal::checkpoint {

std::string checksum(int version, const safetensors::Header& header,
                     std::span<const std::string> keys,
                     const std::function<std::uint32_t(const std::string& tensor)>& crc_of) {
  std::uint32_t crc = 0;
  const auto add = [&](std::string_view part) { crc = crc32(std::as_bytes(std::span(part)), crc); };
  const auto add_value = [&](std::string_view key) {
    if (const auto entry = header.metadata.find(key); entry != header.metadata.end())
      add(entry->second);
  };
  for (const char* key : {kGroupsKey, kParamsKey, kOptionsKey}) add_value(key);
  if (version > 1) {
    add(text(version));
    add_value(kContentsKey);
    for (const std::string& key : keys) add_value(key);
  }
  for (const auto& [name, entry] : header.tensors) {
    add(name);
    if (version > 1) add(entry.dtype + shape_text(entry.shape));
    const std::uint32_t own = crc_of(name);
    crc = crc32(std::as_bytes(std::span(&own, 1)), crc);
  }
  std::string digits;
  for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[crc >> shift & 15];
  return digits;
}

}  // namespace spanstep::internal::checkpoint
