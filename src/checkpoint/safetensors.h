// The safetensors container: eight bytes of length, a JSON header, and the tensors' bytes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/fail.h"
#include "base/files.h"

namespace spanstep::internal::safetensors {

/// The limit of the format's own reader.
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;

inline constexpr std::string_view kMetadata = "__metadata__";

struct Entry {
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::int64_t begin = 0;  ///< From the end of the header.
  std::int64_t end = 0;
};

struct Header {
  std::map<std::string, Entry, std::less<>> tensors;
  std::map<std::string, std::string, std::less<>> metadata;
  std::int64_t data_start = 0;
};

/// Checks that the tensors have the sizes of their shapes, and fill the rest of the source exactly.
Header read_header(const Source& source);

/// Gives the tensors their places, the widest types first so that all are aligned. Returns the
/// bytes of all.
std::int64_t arrange(Header& header);

/// The length and the header, padded to eight bytes.
std::string encode(const Header& header);

template <class... Parts>
[[noreturn]] void fail_corrupt(const Source& source, const Parts&... parts) {
  fail_as(ErrorCode::corrupt, source.name(), ": ", parts...);
}

}  // namespace spanstep::internal::safetensors
