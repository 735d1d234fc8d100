// JSON values. nlohmann/json parses the text, but its own tree is not used: destroying that one
// allocates, and so aborts when memory runs out.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "spanstep/error.h"

namespace spanstep::internal {

inline constexpr std::size_t kMaxJsonDepth = 16;

struct Json {
  using Array = std::vector<Json>;
  using Object = std::map<std::string, Json, std::less<>>;

  /// Null unless it holds a `T`.
  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&value);
  }

  /// Null unless it is an object with that member.
  [[nodiscard]] const Json* find(std::string_view name) const;

  [[nodiscard]] std::optional<double> number() const;

  /// For whole numbers that fit. Writers that have one number type give 5.0 for 5.
  [[nodiscard]] std::optional<std::int64_t> integer() const;

  /// Compact, with members in the order of their names.
  [[nodiscard]] std::string dump() const;

  /// As a message shows it: short.
  [[nodiscard]] std::string shown() const;

  std::variant<std::nullptr_t, bool, std::int64_t, std::uint64_t, double, std::string, Array,
               Object>
      value = nullptr;
};

/// Throws an error with this code, about `what`, for bad syntax, deep nesting or a repeated name.
Json parse_json(std::string_view source, std::string_view what, ErrorCode code);

}  // namespace spanstep::internal
