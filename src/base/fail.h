#pragma once

#include <array>
#include <charconv>
#include <sstream>
#include <string>
#include <string_view>

#include "spanstep/error.h"

namespace spanstep::internal {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.exceptions(std::ios::badbit);  // Or it would swallow a failed allocation.
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

/// The shortest text that reads back as `value`, so that 1.0000001 is not shown as 1.
template <class Number>
std::string number_text(Number value) {
  std::array<char, 32> digits = {};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

/// Throws an error whose message is the parts in a row.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail_as(ErrorCode code, const Parts&... parts) {
  throw Error(code, text(parts...));
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  fail_as(ErrorCode::invalid_argument, parts...);
}

/// What a message is about, such as `gradient of "fc.weight"`. Formatted only on failure.
struct Subject {
  std::string_view role = {};
  std::string_view owner = {};
};

inline std::ostream& operator<<(std::ostream& stream, const Subject& subject) {
  stream << subject.role;
  if (!subject.owner.empty()) stream << " of \"" << subject.owner << '"';
  return stream;
}

}  // namespace spanstep::internal
