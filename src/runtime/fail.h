#pragma once

#include <sstream>
#include <string>
#include <string_view>

#include "spanstep/error.h"

namespace spanstep {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

/// Throws an `invalid_argument` error whose message is the parts in a row.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(ErrorCode::invalid_argument, text(parts...));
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

}  // namespace spanstep
