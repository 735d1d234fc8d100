// Any bytes, read as a packed page or as a saved KV cache, are refused or can be used.
#include <spanstep/spanstep.h>

#include <cstring>

#include "base/crc32.h"
#include "lut/page_format.h"

namespace {

using namespace spanstep;
using namespace spanstep::internal;

// Both get a right checksum first, so that mutations reach what lies behind it.

void try_page(std::span<const std::byte> bytes) {
  std::vector<std::uint32_t> words(bytes.size() / 4);
  if (std::ssize(words) < PageHeader::kWords) return;
  std::memcpy(words.data(), bytes.data(), 4 * words.size());
  words[PageHeader::kWords - 1] = PageHeader::checksum_of(words);
  const PackedPage page(std::as_bytes(std::span(words)));
  if (std::max(page.tokens(), page.dim()) > 1 << 16) return;  // An empty page can claim any side.
  std::vector<float> all(page.tokens() * page.dim());
  std::vector<float> row(page.dim(), 1);
  std::vector<float> column(page.tokens());
  Lut lut({.threads = 1});
  lut.unpack(page, 0, matrix(all.data(), page.tokens(), page.dim()));
  lut.scores(page, matrix(row.data(), 1, page.dim()), matrix(column.data(), 1, page.tokens()));
  lut.mix(page, matrix(column.data(), 1, page.tokens()), matrix(row.data(), 1, page.dim()));
}

void try_cache(std::span<const std::byte> bytes) {
  if (bytes.size() < 4) return;
  std::vector<std::byte> sealed(bytes.begin(), bytes.end());
  const std::uint32_t crc = crc32(bytes.first(bytes.size() - 4));
  std::memcpy(&sealed[sealed.size() - 4], &crc, 4);
  KvCache cache({.kv_heads = 2,
                 .head_dim = 6,
                 .key_bits = 8,
                 .value_bits = 7,
                 .page_tokens = 4,
                 .threads = 1});
  cache.load(sealed);
  std::vector<float> keys(12 * cache.tokens() + 12, 1);
  std::vector<float> values(keys.size());
  cache.attend(matrix(keys.data(), 2, 6), 1, matrix(values.data(), 2, 6));
  cache.read(0, stack(keys.data(), 2, cache.tokens(), 6),
             stack(values.data(), 2, cache.tokens(), 6));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  for (const auto attempt : {try_page, try_cache}) {
    try {
      attempt(std::as_bytes(std::span(data, size)));
    } catch (const Error&) {
      continue;
    }
  }
  return 0;
}
