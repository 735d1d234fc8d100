#include "lut/page_format.h"

#include <cmath>
#include <cstring>

#include "base/crc32.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

static_assert(sizeof(PageHeader) == 4 * PageHeader::kWords);

template <class... Parts>
void expect(bool holds, const Parts&... cause) {
  if (!holds) fail_as(ErrorCode::corrupt, "packed page: ", cause...);
}

void check_header(const PageHeader& h, std::size_t bytes) {
  expect(h.version > 0, "its format version is 0");
  if (h.version != PageHeader::kVersion) {
    fail_as(ErrorCode::unsupported, "packed page: its format version is ", h.version,
            "; it needs a newer release");
  }
  expect(h.bits >= 1 && h.bits <= 8, "bits is ", h.bits);
  expect(h.level_type() == DType::f32 || h.level_type() == DType::f16, "its codebook type is ",
         h.codebook_dtype);
  expect(h.group_size >= 1, "group_size is 0");
  expect(h.segments <= h.tokens && (h.segments > 0 || h.tokens == 0), "it has ", h.segments,
         " segments of ", h.tokens, " tokens");
  const bool countable =
      static_cast<double>(h.tokens) * static_cast<double>(h.groups() * h.group_size) <=
      kMaxElements;
  expect(countable, "it would have more than 2^44 values");
  expect(4 * h.words() == static_cast<std::int64_t>(bytes), "it has ", bytes,
         " bytes, but its header needs ", 4 * h.words());
}

}  // namespace

PageHeader PageHeader::of(const PackedPage& page) {
  if (page.bytes().empty()) fail("the packed page has been moved from");
  PageHeader header;
  std::memcpy(static_cast<void*>(&header), page.bytes().data(), sizeof header);
  return header;
}

std::uint32_t PageHeader::checksum_of(std::span<const std::uint32_t> words) {
  return crc32(std::as_bytes(words.subspan(kWords)), crc32(std::as_bytes(words.first(kWords - 1))));
}

PageBlock::PageBlock(const PackedPage& page, std::int64_t group, std::int64_t first_token,
                     std::int64_t end_token) {
  const PageHeader h = PageHeader::of(page);
  const Segments segments = {h.tokens, h.segments};
  const std::int64_t segment = segments.of_token(first_token);
  const std::byte* book =
      &page.bytes()[4 * (PageHeader::kWords + (group * h.segments + segment) * h.book_words())];
  for (std::int64_t i = 0; i < h.levels(); ++i)
    levels_[i] = read_element(book + i * size_of(h.level_type()), h.level_type());
  const std::int64_t length = std::min<std::int64_t>(h.group_size, h.dim - group * h.group_size);
  const std::int64_t start = h.codes_start() + (first_token * h.groups() + group) * h.group_words();
  coded = {{reinterpret_cast<const std::uint32_t*>(page.bytes().data()) + start,
            std::min(end_token, segments.start(segment + 1)) - first_token,
            divide_up(length * h.bits, 32), h.groups() * h.group_words()},
           length,
           static_cast<int>(h.bits),
           levels_.data(),
           h.level_type() == DType::f16 ? reinterpret_cast<const std::uint16_t*>(book) : nullptr};
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

PackedPage::PackedPage(std::span<const std::byte> stored) {
  PageHeader header;
  expect(stored.size() >= sizeof header, "it is cut short, at ", stored.size(), " bytes");
  std::memcpy(static_cast<void*>(&header), stored.data(), sizeof header);
  expect(header.magic == PageHeader::kMagic, "it does not start with SPPG");
  // Before the header is believed, so that damage there is not taken for a newer format.
  words_.resize(stored.size() / 4);
  std::memcpy(words_.data(), stored.data(), 4 * words_.size());
  expect(header.checksum == PageHeader::checksum_of(words_), "it is cut short or corrupt: its ",
         stored.size(), " bytes do not match its checksum");
  const FloatMode mode;
  check_header(header, stored.size());
  for (std::int64_t at = sizeof header; at < 4 * header.codes_start();
       at += size_of(header.level_type())) {
    expect(std::isfinite(read_element(&bytes()[at], header.level_type())), "the level at byte ", at,
           " is not finite");
  }
}

std::int64_t PackedPage::tokens() const { return PageHeader::of(*this).tokens; }
std::int64_t PackedPage::dim() const { return PageHeader::of(*this).dim; }

}  // namespace spanstep
