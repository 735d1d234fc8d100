// Any bytes, read as a saved KV cache of either version, are refused or can be used.
#include <spanstep/error.h>
#include <spanstep/kv_cache.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "base/crc32.h"

namespace {

using namespace spanstep;

/// The header in words of 64 bits, as docs/kv-cache.md lists it.
using Header = std::array<std::int64_t, 10>;

KvOptions options_for(const Header& header) {
  const auto small = [&](int word, std::int64_t most) {
    return std::clamp<std::int64_t>(header[word], 0, most);
  };
  const bool extended = header[0] >> 32 > 1;
  return {.kv_heads = small(1, 3),
          .head_dim = small(2, 130),
          .key_bits = header[3],
          .value_bits = header[4],
          .page_tokens = small(5, 130),
          .sink_tokens = header[6],
          .threads = 1,
          .value_dim = extended ? small(8, 130) : 0,
          .open_dtype = static_cast<DType>(extended ? small(9, 2) : 0),
          .draft_tokens = 0,
          .window_tokens = 200};
}

void use(KvCache& cache) {
  const KvOptions& o = cache.options();
  const std::int64_t value_dim = o.value_dim > 0 ? o.value_dim : o.head_dim;
  std::vector<float> keys(o.kv_heads * o.window_tokens * o.head_dim, 1);
  std::vector<float> values(o.kv_heads * o.window_tokens * value_dim, 1);
  const auto key_view = [&](std::int64_t n) {
    return stack(keys.data(), o.kv_heads, n, o.head_dim);
  };
  const auto value_view = [&](std::int64_t n) {
    return stack(values.data(), o.kv_heads, n, value_dim);
  };
  const std::int64_t seen = std::min(cache.tokens(), o.window_tokens);
  if (seen > 0) cache.attend(key_view(1), 1, value_view(1));
  cache.read(cache.tokens() - seen, key_view(seen), value_view(seen));
  cache.truncate(cache.tokens() - seen / 3);
  cache.append(key_view(o.page_tokens), value_view(o.page_tokens));

  // What it then saves must load.
  std::vector<std::byte> saved(cache.saved_bytes());
  cache.save(saved);
  try {
    cache.load(saved);
  } catch (const Error&) {
    std::abort();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Header header;
  if (size < sizeof header) return 0;
  std::memcpy(header.data(), data, sizeof header);
  // A right checksum lets mutations reach what lies behind it.
  std::vector<std::byte> sealed(size);
  std::memcpy(sealed.data(), data, size);
  const std::uint32_t crc = internal::crc32(std::span(sealed).first(size - 4));
  std::memcpy(&sealed[size - 4], &crc, 4);
  try {
    KvCache cache(options_for(header));
    cache.load(sealed);
    use(cache);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
