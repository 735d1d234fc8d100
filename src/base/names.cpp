#include "base/names.h"

#include <array>
#include <bit>

#include "base/fail.h"

namespace spanstep::internal {
namespace {

/// The bytes of the character that `rest` starts with; 0 if it is malformed or NUL.
std::size_t character_bytes(std::string_view rest) {
  const auto lead = static_cast<unsigned char>(rest[0]);
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) return lead == 0 ? 0 : 1;
  if (bytes == 1 || bytes > 4 || bytes > rest.size()) return 0;
  std::uint32_t code = lead & (0x7FU >> bytes);
  for (const char next : rest.substr(1, bytes - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  constexpr std::array<std::uint32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code < 0xE000;
  return code >= kLeast[bytes] && code <= 0x10FFFF && !surrogate ? bytes : 0;
}

}  // namespace

void check_name(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    fail("a parameter's name has ", name.size(), " bytes, but must have 1 to ", kMaxNameBytes);
  }
  check_text(name, "a parameter's name");
}

void check_text(std::string_view given, std::string_view what) {
  for (std::size_t at = 0; at < given.size();) {
    const std::size_t bytes = character_bytes(given.substr(at));
    if (bytes == 0) {
      fail(what, " must be UTF-8 without NUL, but byte ", at, ", after \"", given.substr(0, at),
           "\", is not");
    }
    at += bytes;
  }
}

std::uint64_t hash_name(std::string_view name) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : name) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace spanstep::internal
