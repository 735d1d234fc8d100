#include "kv/page.h"

#include <cmath>

#include "exec/cpu.h"
#include "kv/levels.h"

namespace spanstep::internal::kv {
namespace {

using kernels::KvLane;
using kernels::Outstanding;

/// Codes are [words, length]: each column holds its `depth` codes in `words` words.
struct CodeShape {
  CodeShape(bool is_keys, std::int64_t tokens, std::int64_t dim, int bits)
      : depth(is_keys ? dim : tokens),
        length(is_keys ? tokens : dim),
        words(divide_up(divide_up(depth, 2) * bits, 16)) {}
  explicit CodeShape(const KvLane& lane)
      : CodeShape(lane.is_keys, lane.tokens, lane.dim, lane.levels->bits) {}

  std::int64_t depth;
  std::int64_t length;
  std::int64_t words;
};

}  // namespace

kernels::LaneFloats take_lane_floats(Arena& arena, std::int64_t dim, std::int64_t tokens) {
  return {arena.take<float>(dim), arena.take<float>(dim), arena.take<float>(dim),
          arena.take<float>(tokens), arena.take<float>(tokens)};
}

PageFormat::PageFormat(const KvOptions& options) : PageFormat(options, resolve(options.isa)) {}

PageFormat::PageFormat(const KvOptions& options, Isa isa)
    : memory(kernels::memory_kernels(isa)),
      pages(kernels::page_kernels(isa)),
      kv(kernels::kv_kernels(isa)),
      heads(options.kv_heads),
      dims{options.head_dim, options.value_dim > 0 ? options.value_dim : options.head_dim},
      levels{curve_levels(options.key_bits), curve_levels(options.value_bits)} {}

std::int64_t PageFormat::lane_bytes(Side side, std::int64_t tokens) const {
  const CodeShape codes(side == kKeys, tokens, dims[side], levels[side].bits);
  return round_up(4 * codes.words * codes.length + std::int64_t{sizeof(Outstanding)} + 2 * tokens +
                      5 * dims[side],
                  4);
}

Page PageFormat::new_page(const TokenRange& tokens) const {
  return {tokens, std::make_shared<Buffer>(page_bytes(tokens.count()) + kernels::kOverreach,
                                           Subject{"a page"})};
}

KvLane PageFormat::lane(const Page& page, std::int64_t head, Side side) const {
  const std::int64_t tokens = page.tokens.count();
  const std::int64_t dim = dims[side];
  const std::int64_t keys = lane_bytes(kKeys, tokens);
  auto* codes = reinterpret_cast<std::uint32_t*>(
      page.memory->span().data() + head * (keys + lane_bytes(kValues, tokens)) + side * keys);
  const CodeShape shape(side == kKeys, tokens, dim, levels[side].bits);
  auto* outstanding = reinterpret_cast<Outstanding*>(codes + shape.words * shape.length);
  auto* halves = reinterpret_cast<std::uint16_t*>(outstanding + 1);
  return {.is_keys = side == kKeys,
          .tokens = tokens,
          .dim = dim,
          .levels = &levels[side],
          .codes = codes,
          .outstanding = outstanding,
          .token_scales = halves,
          .means = halves + tokens,
          .outstanding_numbers = halves + tokens + dim,
          .channel_scales = reinterpret_cast<std::int8_t*>(halves + tokens + 2 * dim),
          .next = nullptr};
}

Page PageFormat::cut(const Page& page, std::int64_t end) const {
  Page kept = new_page({page.tokens.first, end});
  for (std::int64_t head = 0; head < heads; ++head) {
    for (const Side side : kSides) {
      const KvLane from = lane(page, head, side);
      const KvLane to = lane(kept, head, side);
      const CodeShape shape(to);
      for (std::int64_t w = 0; w < shape.words; ++w) {
        std::copy_n(from.codes + w * CodeShape(from).length, shape.length,
                    to.codes + w * shape.length);
      }
      std::copy_n(from.token_scales, to.tokens, to.token_scales);
      std::copy_n(from.means, to.dim, to.means);
      std::copy_n(from.channel_scales, to.dim, to.channel_scales);
      if (from.outstanding->token < to.tokens) {
        *to.outstanding = *from.outstanding;
        std::copy_n(from.outstanding_numbers, to.dim, to.outstanding_numbers);
      }
    }
  }
  return kept;
}

bool PageFormat::is_sound(const Page& page) const {
  for (std::int64_t head = 0; head < heads; ++head) {
    for (const Side side : kSides) {
      const KvLane l = lane(page, head, side);
      const auto [token, form] = *l.outstanding;
      const DType type = (form & Outstanding::kF16) != 0 ? DType::f16 : DType::bf16;
      const double squares =
          memory.sum_squares({l.token_scales, DType::bf16}, 1, l.tokens + l.dim) +
          memory.sum_squares({l.outstanding_numbers, type}, 1, l.dim);
      if (!std::isfinite(squares) || token >= l.tokens || form >= 2 * Outstanding::kCentered)
        return false;
    }
  }
  return true;
}

std::int8_t channel_code(float scale) {
  return static_cast<std::int8_t>(std::lrint(std::clamp(4 * std::log2(scale), -128.0F, 127.0F)));
}

float channel_scale(std::int8_t code) {
  static constexpr std::array kQuarters = {1.0F, 1.18920712F, 1.41421356F, 1.68179283F};
  return kQuarters[code & 3] * std::bit_cast<float>((127 + (code >> 2)) << 23);
}

}  // namespace spanstep::internal::kv
