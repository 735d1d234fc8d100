#pragma once

#include <cstdint>
#include <string_view>

namespace spanstep::internal {

inline constexpr std::size_t kMaxNameBytes = 4096;

/// Throws unless `name` is UTF-8 text that C strings and JSON can both carry.
void check_name(std::string_view name);

/// Throws unless it is UTF-8 without NUL.
void check_text(std::string_view given, std::string_view what);

/// 64-bit FNV-1a. Stochastic rounding depends on it, so it must never change.
std::uint64_t hash_name(std::string_view name);

}  // namespace spanstep::internal
