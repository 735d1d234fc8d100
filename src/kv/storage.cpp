// The stored form of a KV cache, version 1. docs/kv-cache.md specifies it.
#include <algorithm>
#include <cmath>

#include "base/crc32.h"
#include "kv/layer.h"

namespace spanstep::internal {
namespace {

struct Header {
  static constexpr std::uint32_t kMagic = 0x564B5053;  // "SPKV"
  static constexpr std::uint32_t kVersion = 1;

  std::uint32_t magic = kMagic;
  std::uint32_t version = kVersion;
  std::array<std::int64_t, 6> options = {};
  std::int64_t tokens = 0;
};

template <class T>
std::span<std::byte> bytes_of(T& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

using Tables = std::array<std::vector<Float16>, 2>;

/// Calls `visit(bytes)` for each part between the header and the checksum, in order.
template <class KvLayer, class Visit>
void for_each_part(const KvLayer& layer, Tables& tables, Visit visit) {
  for (std::vector<Float16>& table : tables) visit(std::as_writable_bytes(std::span(table)));
  for (const Buffer& page : layer.pages) visit(page.span());
  for (const auto& [first, count] : layer.exact_runs()) {
    for (std::int64_t row = 0; row < layer.lanes() * count; ++row) {
      auto* start = static_cast<float*>(layer.exact_rows(row / count, first + row % count).data);
      visit(std::as_writable_bytes(std::span(start, layer.options.head_dim)));
    }
  }
}

Tables tables_of(const std::array<kv::PageCodec, 2>& codecs) {
  Tables tables;
  for (int side = 0; side < 2; ++side)
    tables[side].assign(codecs[side].table().begin(), codecs[side].table().end());
  return tables;
}

}  // namespace

std::int64_t KvLayer::saved_bytes() const {
  return std::int64_t{sizeof(Header)} + (2 << options.key_bits) + (2 << options.value_bits) +
         bytes() + 4;
}

void KvLayer::save(Sink& sink) const {
  Header header = {.tokens = tokens};
  KvOptions own = options;
  std::ranges::transform(stored_fields(own), header.options.begin(),
                         [](const Field& field) { return *std::get<std::int64_t*>(field.target); });
  std::int64_t offset = 0;
  std::uint32_t crc = 0;
  const auto put = [&](std::span<const std::byte> part) {
    sink.write(offset, part);
    offset += std::ssize(part);
    crc = crc32(part, crc);
  };
  put(bytes_of(header));
  Tables levels = tables_of(codecs);
  for_each_part(*this, levels, put);
  sink.write(offset, bytes_of(crc));
  sink.commit();
}

void KvLayer::load(const Source& source) {
  const auto expect = [&](bool holds, const char* cause) {
    if (!holds) fail_as(ErrorCode::corrupt, source.name(), ": ", cause);
  };
  std::int64_t offset = 0;
  std::uint32_t crc = 0;
  const auto get = [&](std::span<std::byte> part) {
    expect(std::ssize(part) <= source.size() - offset, "it is cut short");
    source.read(offset, part);
    offset += std::ssize(part);
    crc = crc32(part, crc);
  };
  Header header;
  get(bytes_of(header));
  expect(header.magic == Header::kMagic, "it is not a saved KV cache");
  if (header.version != Header::kVersion) {
    fail_as(ErrorCode::unsupported, source.name(), ": its format version is ", header.version,
            "; it needs a newer release");
  }
  const std::int64_t* stored = header.options.data();
  for (const Field& field : stored_fields(options)) {
    const std::int64_t own = *std::get<std::int64_t*>(field.target);
    if (*stored++ != own) {
      fail_as(ErrorCode::mismatch, source.name(), ": its ", field.name, " is ", stored[-1],
              ", but this cache's is ", own);
    }
  }
  expect(header.tokens >= 0 && header.tokens / options.page_tokens <= source.size() / page_bytes(),
         "it is cut short");
  tokens = header.tokens;
  while (std::ssize(pages) < tokens / options.page_tokens)
    pages.emplace_back(page_bytes(), Subject{"a page"});
  Tables levels = tables_of(codecs);
  for_each_part(*this, levels, get);
  const std::uint32_t expected = crc;
  std::uint32_t checksum = 0;
  get(bytes_of(checksum));
  expect(offset == source.size(), "it is too long");
  expect(checksum == expected, "it is corrupt: its contents do not match its checksum");

  // What later appends rely on. Decoded tokens can be a little larger than any that came in.
  const std::span floats(reinterpret_cast<const float*>(exact.span().data()),
                         exact.span().size() / 4);
  expect(std::ranges::all_of(floats, [](float x) { return std::abs(x) < 1e21F; }),
         "a float32 token is out of range");
  bool finite = true;
  for (int side = 0; side < 2; ++side) {
    finite &= std::isfinite(
        tables.memory.sum_squares({levels[side].data(), DType::f16}, 1, std::ssize(levels[side])));
    expect(std::ranges::is_sorted(levels[side], {}, [](Float16 x) { return to_float(x); }),
           "a table does not ascend");
    codecs[side].set_table(levels[side]);
  }
  for (const Buffer& page : pages) {
    for (std::int64_t lane = 0; lane < lanes(); ++lane)
      finite &= codec(lane).is_sound(page_of(page, lane));
  }
  expect(finite, "it holds a number that is not finite");
}

}  // namespace spanstep::internal
