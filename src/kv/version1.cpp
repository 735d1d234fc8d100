// Pages of format version 1. They decode by today's formula, so only their layout changes.
#include <cstring>

#include "kv/storage.h"

namespace spanstep::internal::kv {
namespace {

/// Codes run along rows that start on a word: a row for each channel of the keys, and for each
/// token of the values. Then come bf16 token scales, bf16 means and int8 channel scales.
struct Version1Head {
  Version1Head(const PageFormat& format, Side side, std::int64_t tokens)
      : row_bytes(
            4 *
            divide_up((side == kKeys ? tokens : format.dims[side]) * format.levels[side].bits, 32)),
        code_bytes((side == kKeys ? format.dims[side] : tokens) * row_bytes),
        bytes(round_up(code_bytes + 2 * tokens + 3 * format.dims[side], 4)) {}

  std::int64_t row_bytes;
  std::int64_t code_bytes;
  std::int64_t bytes;
};

}  // namespace

std::int64_t version1_page_bytes(const PageFormat& format, std::int64_t page_tokens) {
  return format.heads * (Version1Head(format, kKeys, page_tokens).bytes +
                         Version1Head(format, kValues, page_tokens).bytes);
}

void import_version1_page(const PageFormat& format, std::int64_t page_tokens,
                          const std::byte* stored, const Page& page) {
  const std::int64_t tokens = page.tokens.count();
  const std::int64_t skipped = page_tokens - tokens;
  std::vector<std::uint8_t> codes(format.widest() * padded(tokens));
  for (std::int64_t head = 0; head < format.heads; ++head) {
    for (const Side side : kSides) {
      const Version1Head old(format, side, page_tokens);
      const kernels::PackedHead packed = format.packed_head(page, head, side);
      const int bits = packed.levels->bits;
      for (std::int64_t c = 0; c < packed.dim; ++c) {
        for (std::int64_t t = 0; t < tokens; ++t) {
          const std::int64_t bit = side == kKeys ? 8 * c * old.row_bytes + (skipped + t) * bits
                                                 : 8 * (skipped + t) * old.row_bytes + c * bits;
          std::uint16_t pair = 0;
          std::memcpy(&pair, stored + bit / 8, sizeof pair);
          codes[c * padded(tokens) + t] =
              static_cast<std::uint8_t>(pair >> bit % 8 & ((1 << bits) - 1));
        }
      }
      format.kv.pack({codes.data(), packed.dim, tokens, padded(tokens)}, packed);
      const std::byte* means = stored + old.code_bytes + 2 * page_tokens;
      std::memcpy(packed.token_scales, means - 2 * tokens, 2 * tokens);
      std::memcpy(packed.means, means, 2 * packed.dim);
      std::memcpy(packed.channel_scales, means + 2 * packed.dim, packed.dim);
      stored += old.bytes;
    }
  }
}

}  // namespace spanstep::internal::kv
