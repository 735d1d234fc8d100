#include "kv/page.h"

#include <cmath>

#include "exec/cpu.h"
#include "kv/levels.h"

namespace spanstep::internal::kv {

using kernels::Outlier;
using kernels::PackedHead;

namespace {

/// Copies one token's codes between two heads of values. The target's must still be zeros.
void copy_value_codes(const PackedHead& from, std::int64_t source, const PackedHead& to,
                      std::int64_t target) {
  // Bit by bit, as a code may straddle two words. `PackedHead::words` has the layout.
  for (int bit = 0; bit < to.levels->bits; ++bit) {
    const auto place_of = [&](std::int64_t token) {
      const std::int64_t in_halves = token / 2 * to.levels->bits + bit;
      return std::pair(in_halves / 16, static_cast<int>(token % 2 * 16 + in_halves % 16));
    };
    const auto [from_row, from_bit] = place_of(source);
    const auto [to_row, to_bit] = place_of(target);
    const std::uint32_t* in = from.words[from_row];
    std::uint32_t* out = to.words[to_row];
    for (std::int64_t c = 0; c < to.dim; ++c) out[c] |= (in[c] >> from_bit & 1) << to_bit;
  }
}

}  // namespace

kernels::HeadScales take_head_scales(Arena& arena, std::int64_t dim, std::int64_t tokens) {
  return {.means = arena.take<float>(dim),
          .channel_scales = arena.take<float>(dim),
          .outlier = arena.take<float>(dim),
          .token_scales = arena.take<float>(tokens),
          .centered = arena.take<float>(tokens)};
}

PageFormat::PageFormat(const KvOptions& options) : PageFormat(options, resolve(options.isa)) {}

PageFormat::PageFormat(const KvOptions& options, Isa isa)
    : memory(kernels::memory_kernels(isa)),
      kv(kernels::kv_kernels(isa)),
      has_dot_product(internal::has_dot_product(isa)),
      heads(options.kv_heads),
      dims{options.head_dim, options.value_dim > 0 ? options.value_dim : options.head_dim},
      levels{curve_levels(options.key_bits), curve_levels(options.value_bits)} {}

kernels::StridedRows<std::uint32_t> PageFormat::word_shape(Side side, std::int64_t tokens) const {
  const std::int64_t depth = side == kKeys ? dims[side] : tokens;
  const std::int64_t columns = side == kKeys ? tokens : dims[side];
  // Each half of a column's words holds every other code.
  return {nullptr, divide_up(divide_up(depth, 2) * levels[side].bits, 16), columns, columns};
}

std::int64_t PageFormat::head_bytes(Side side, std::int64_t tokens) const {
  const auto words = word_shape(side, tokens);
  // A token has a scale of two bytes. A channel has a mean and a number of the outlier, of two
  // bytes each, and a scale of one.
  return round_up(
      4 * words.rows * words.columns + std::int64_t{sizeof(Outlier)} + 2 * tokens + 5 * dims[side],
      4);
}

Page PageFormat::new_page(const TokenRange& tokens) const {
  return {tokens,
          Shared(tight_buffer(page_bytes(tokens.count()) + kernels::kOverreadBytes, {"a page"}))};
}

PackedHead PageFormat::packed_head(const Page& page, std::int64_t head, Side side) const {
  const std::int64_t tokens = page.tokens.count();
  const std::int64_t dim = dims[side];
  const std::int64_t key_bytes = head_bytes(kKeys, tokens);
  const std::int64_t start =
      head * (key_bytes + head_bytes(kValues, tokens)) + (side == kValues ? key_bytes : 0);
  auto words = word_shape(side, tokens);
  words.data = reinterpret_cast<std::uint32_t*>(page.memory->span().data() + start);
  auto* outlier = reinterpret_cast<Outlier*>(words[words.rows]);
  auto* halves = reinterpret_cast<std::uint16_t*>(outlier + 1);
  return {.is_keys = side == kKeys,
          .tokens = tokens,
          .dim = dim,
          .levels = &levels[side],
          .words = words,
          .outlier = outlier,
          .token_scales = halves,
          .means = halves + tokens,
          .outlier_numbers = halves + tokens + dim,
          .channel_scales = reinterpret_cast<std::int8_t*>(halves + tokens + 2 * dim),
          .next = words.data,
          .has_dot_product = has_dot_product};
}

Page PageFormat::without(const Page& page, const TokenRange& gone) const {
  Page kept = new_page({page.tokens.first, page.tokens.end - gone.count()});
  const std::int64_t before = gone.first - page.tokens.first;
  const std::int64_t resume = before + gone.count();
  const std::int64_t after = page.tokens.end - gone.end;
  const auto copy_around_gap = [&](const auto* from, auto* to) {
    std::copy_n(from + resume, after, std::copy_n(from, before, to));
  };
  for (std::int64_t head = 0; head < heads; ++head) {
    for (const Side side : kSides) {
      const PackedHead from = packed_head(page, head, side);
      const PackedHead to = packed_head(kept, head, side);
      if (side == kKeys) {
        for (std::int64_t row = 0; row < to.words.rows; ++row)
          copy_around_gap(from.words[row], to.words[row]);
      } else {
        for (std::int64_t t = 0; t < to.tokens; ++t)
          copy_value_codes(from, t < before ? t : t + gone.count(), to, t);
      }
      copy_around_gap(from.token_scales, to.token_scales);
      std::copy_n(from.means, to.dim, to.means);
      std::copy_n(from.channel_scales, to.dim, to.channel_scales);
      if (from.outlier->token < before || from.outlier->token >= resume) {
        *to.outlier = *from.outlier;
        if (to.outlier->token >= resume) to.outlier->token -= gone.count();
        std::copy_n(from.outlier_numbers, to.dim, to.outlier_numbers);
      }
    }
  }
  return kept;
}

bool PageFormat::is_sound(const Page& page) const {
  for (std::int64_t head = 0; head < heads; ++head) {
    for (const Side side : kSides) {
      const PackedHead packed = packed_head(page, head, side);
      const auto [token, flags] = *packed.outlier;
      const DType outlier_type = (flags & Outlier::kF16) != 0 ? DType::f16 : DType::bf16;
      const double squares =
          memory.sum_squares({packed.token_scales, DType::bf16}, 1, packed.tokens) +
          memory.sum_squares({packed.means, DType::bf16}, 1, packed.dim) +
          memory.sum_squares({packed.outlier_numbers, outlier_type}, 1, packed.dim);
      if (!std::isfinite(squares) || token >= packed.tokens || flags >= 2 * Outlier::kCentered)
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
