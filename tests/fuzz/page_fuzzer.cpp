// Any bytes, read as a packed page, are refused or can be used.
#include <spanstep/spanstep.h>

#include <cstring>

#include "lut/page_format.h"

namespace {

using namespace spanstep;
using namespace spanstep::internal;

/// It gets a right checksum first, so that mutations reach what lies behind it.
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

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    try_page(std::as_bytes(std::span(data, size)));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
