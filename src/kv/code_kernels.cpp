// Packed codes: writing them, reading them, and products with them.
//
// For codes of more than 4 bits, a product a levels[codes] expands a strip of the codes into L1,
// where it serves every row of a. The levels are whole multiples of a unit and become 16-bit
// integers, and a is rounded to 16-bit integers too. One instruction then multiplies two rows of
// codes and adds them, with exact sums. byte_kernels.cpp has the product for narrower codes.
#include "kv/codes.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

template <TableSize kSize>
void expand_by(const Codes codes, const float* table, FloatMatrix out) {
  for (int r = 0; r < codes.depth; r += 2) {
    for (std::int64_t i = 0; i < codes.words.columns; i += kLanes) {
      const VU pair = code_pair(codes.columns(i, kLanes).words, codes.bits, r / 2);
      store(look_up<kSize>(table, hn::BitCast(kI, hn::And(pair, word(0xFFFF)))), out[r] + i);
      if (r + 1 < codes.depth)
        store(look_up<kSize>(table, hn::BitCast(kI, hn::ShiftRight<16>(pair))), out[r + 1] + i);
    }
  }
}

void expand_floats(const Codes& codes, const KvLevels& levels, FloatMatrix out) {
  const TableSize size = table_size(1 << levels.bits);
  if (size == TableSize::one) expand_by<TableSize::one>(codes, levels.table, out);
  if (size == TableSize::two) expand_by<TableSize::two>(codes, levels.table, out);
  if (size == TableSize::many) expand_by<TableSize::many>(codes, levels.table, out);
}

/// The product with one chunk in float32, for levels without a unit and targets without vectors.
[[gnu::noinline]] void multiply_floats(const ChunkProduct& product) {
  const auto& [a, chunk, levels, a_is_signed, upcoming, out, output] = product;
  constexpr std::int64_t kColumns = 2 * kPad;
  alignas(64) float memory[kChunkDepth * kColumns];
  for (std::int64_t i = 0; i < chunk.words.columns; i += kColumns) {
    const Codes part = chunk.columns(i, kColumns);
    const FloatMatrix strip = {memory, part.depth, part.words.columns, kColumns};
    expand_floats(part, levels, strip);
    small_product<float>(a, strip, out.column_slice(i, strip.columns), output);
  }
}

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128

constexpr hn::ScalableTag<std::int16_t> kI16;
using VI16 = hn::Vec<hn::ScalableTag<std::int16_t>>;

/// A strip has two vectors of 16-bit integers for each pair of rows.
constexpr std::int64_t kStripStride = 4 * kLanes;

/// Fills one vector of each pair of a strip's rows with the levels, as multiples of their unit.
template <int kBits>
void expand_integers(const Codes& codes, const KvLevels& levels, std::int16_t* strip) {
  const VI16 slope = hn::Set(kI16, levels.slope);
  for_each_pair<kBits>(codes, [&](std::int64_t first, int pair, VU two) SPANSTEP_LAMBDA {
    // This is `curve_multiple` of levels.cpp.
    const VI16 t = hn::Add(hn::ShiftLeft<16 - kBits>(hn::BitCast(kI16, two)),
                           hn::Set(kI16, (1 << (15 - kBits)) - 32768));
    const VI16 square = hn::MulHigh(t, t);
    hn::Store(hn::ShiftRight<1>(hn::MulHigh(t, hn::Add(hn::MulHigh(square, square), slope))), kI16,
              strip + (first + pair) * kStripStride);
  });
}

/// A chunk of a's columns. Each row is rounded to whole multiples of its own unit.
struct RoundedRows {
  alignas(64) std::int16_t multiples[kTileQueries][kChunkDepth];
  float units[kTileQueries];  ///< The row's unit times the levels': that of a sum of products.
};

/// Takes the finest unit under which a row's numbers fit 16 bits, and any sum of products fits 32.
SPANSTEP_INLINE void round_rows(ConstFloatMatrix a, const KvLevels& levels, RoundedRows& rounded) {
  // A sum of products is at most the row's total size times the largest level. The margin is for
  // the rounding.
  const float largest_level = -levels.table[0] / levels.unit;  // The first is the most negative.
  const float unit_per_total = largest_level * (1.001F / 0x1p31F);
  const std::int64_t last = (a.columns - 1) / kLanes * kLanes;
  for (std::int64_t n = 0; n < a.rows; ++n) {
    const float* row = a[n];
    const V tail = first_lanes(load(row + last), a.columns - last);
    V peak = hn::Abs(tail);
    V total = peak;
    for (std::int64_t r = 0; r < last; r += kLanes) {
      const V size = hn::Abs(load(row + r));
      peak = hn::Max(peak, size);
      total = hn::Add(total, size);
    }
    const V by_peak = hn::MulAdd(hn::MaxOfLanes(kF, peak), splat(1.0F / 32767), splat(1e-37F));
    const V by_total = hn::Mul(hn::SumOfLanes(kF, total), splat(unit_per_total));
    // Adding 0 times the total makes the unit NaN if a number is not finite, which Max may hide.
    const V unit = hn::MulAdd(by_total, splat(0), hn::Max(by_peak, by_total));
    const V inverse = hn::Div(splat(1), unit);
    const auto put = [&](V x, std::int64_t r) SPANSTEP_LAMBDA {
      const hn::Rebind<std::int16_t, Floats> narrow;
      const VI whole = hn::Sub(hn::BitCast(kI, hn::MulAdd(x, inverse, splat(kRounder))),
                               hn::BitCast(kI, splat(kRounder)));
      hn::Store(hn::DemoteTo(narrow, whole), narrow, rounded.multiples[n] + r);
    };
    for (std::int64_t r = 0; r < last; r += kLanes) put(load(row + r), r);
    put(tail, last);
    rounded.units[n] = hn::GetLane(unit) * levels.unit;
  }
}

/// `kRows` rows of the product with a strip, from row `first` on, summed in registers.
template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_strip_tile(const RoundedRows& a, std::int64_t first,
                                           const std::int16_t* strip, std::int64_t depth,
                                           const FloatMatrix& out, Output output) {
  VI sums[kRows * kVectors];
  VI spares[kRows * kVectors];  // Targets that do not add a pair's products keep two sums.
  unrolled<kRows * kVectors>([&](int i) SPANSTEP_LAMBDA { sums[i] = spares[i] = hn::Zero(kI); });
  const std::int16_t* row = a.multiples[first];
#pragma GCC unroll 2  // Or else GCC copies every sum in every turn.
  for (const std::int16_t* end = row + depth; row < end; row += 2, strip += kStripStride) {
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      std::int32_t pair;
      std::memcpy(&pair, row + n * kChunkDepth, sizeof pair);
      unrolled<kVectors>([&](int j) SPANSTEP_LAMBDA {
        const int i = n * kVectors + j;
        sums[i] = hn::ReorderWidenMulAccumulate(kI, hn::BitCast(kI16, hn::Set(kI, pair)),
                                                hn::Load(kI16, strip + 2 * j * kLanes), sums[i],
                                                spares[i]);
      });
    });
  }
  const FloatMatrix to = out;  // A copy, which the stores below cannot alias.
  unrolled<kRows * kVectors>([&](int i) SPANSTEP_LAMBDA {
    const std::int64_t n = first + i / kVectors;
    float* at = to[n] + i % kVectors * kLanes;
    const V sum = hn::ConvertTo(kF, hn::RearrangeToOddPlusEven(sums[i], spares[i]));
    store(hn::MulAdd(sum, splat(a.units[n]), output == Output::add ? load(at) : hn::Zero(kF)), at);
  });
}

template <int kVectors>
SPANSTEP_INLINE void multiply_strip(const RoundedRows& a, const std::int16_t* strip,
                                    std::int64_t depth, const FloatMatrix& out, Output output) {
  std::int64_t n = 0;
  for (; n + 4 <= out.rows; n += 4)
    multiply_strip_tile<4, kVectors>(a, n, strip, depth, out, output);
  if (out.rows - n == 3) multiply_strip_tile<3, kVectors>(a, n, strip, depth, out, output);
  if (out.rows - n == 2) multiply_strip_tile<2, kVectors>(a, n, strip, depth, out, output);
  if (out.rows - n == 1) multiply_strip_tile<1, kVectors>(a, n, strip, depth, out, output);
}

[[gnu::noinline]] void multiply_integers(const ChunkProduct& product) {
  const auto& [a, chunk, levels, a_is_signed, upcoming, out, output] = product;
  constexpr decltype(&expand_integers<5>) kByBits[] = {expand_integers<5>, expand_integers<6>,
                                                       expand_integers<7>, expand_integers<8>};
  RoundedRows rounded;
  round_rows(a, levels, rounded);
  alignas(64) std::int16_t strip[kChunkDepth / 2 * kStripStride];
  const std::int64_t column_words = chunk.words.rows;
  for (std::int64_t i = 0; i < chunk.words.columns; i += 2 * kLanes) {
    const int vectors = i + kLanes < chunk.words.columns ? 2 : 1;
    for (int j = 0; j < vectors; ++j) {
      const std::int64_t column = i + j * kLanes;
      // An equal share of the upcoming words in memory order, and not those of these columns.
      for (std::int64_t at = column * column_words; at < (column + kLanes) * column_words; at += 16)
        prefetch(upcoming + at);
      kByBits[chunk.bits - 5](chunk.columns(column, kLanes), levels, strip + 2 * j * kLanes);
    }
    const FloatMatrix to = out.column_slice(i, vectors * kLanes);
    vectors == 2 ? multiply_strip<2>(rounded, strip, chunk.depth, to, output)
                 : multiply_strip<1>(rounded, strip, chunk.depth, to, output);
  }
}

#endif

}  // namespace

void multiply_codes(const FloatMatrix& a, const PackedHead& head, const FloatMatrix& out) {
  SPANSTEP_ASSERT(a.rows == out.rows && a.rows <= kTileQueries && a.columns == head.depth());
  SPANSTEP_ASSERT(is_padded(a) && is_padded(out) && out.columns == head.words.columns);
  auto* multiply_chunk = multiply_floats;
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  if (head.levels->unit > 0 && head.levels->bits > 4) multiply_chunk = multiply_integers;
#endif
#if SPANSTEP_HAS_BYTE_PRODUCTS
  if (head.levels->unit > 0 && head.levels->bits <= 4)
    multiply_chunk = head.has_dot_product ? multiply_bytes<true> : multiply_bytes<false>;
#endif
  for (std::int64_t first = 0; first < head.depth(); first += kChunkDepth) {
    const std::int64_t depth = least(kChunkDepth, head.depth() - first);
    multiply_chunk({.a = {a.data + first, a.rows, depth, a.stride},
                    .chunk = {head, first, depth},
                    .levels = *head.levels,
                    .a_is_signed = head.is_keys,
                    .upcoming = head.next + first / 32 * head.levels->bits * head.words.stride,
                    .out = {out.data, out.rows, out.columns, out.stride},
                    .output = first == 0 ? Output::replace : Output::add});
  }
}

void look_up_levels(const PackedHead& head, FloatMatrix out) {
  SPANSTEP_ASSERT(is_padded(out) && out.rows == head.depth());
  expand_floats(Codes(head), *head.levels, out);
}

void pack(StridedRows<const std::uint8_t> codes, const PackedHead& head) {
  SPANSTEP_ASSERT(codes.stride % kPad == 0 && codes.stride >= head.tokens);
  const Codes all(head);
  for (std::int64_t i = 0; i < all.words.columns; i += kLanes) {
    const std::int64_t live = least(kLanes, all.words.columns - i);
    std::uint32_t* words = head.words.data + i;
    const auto put = [&](VU full) SPANSTEP_LAMBDA {
      live == kLanes ? hn::StoreU(full, kU, words)
                     : store_first(DType::f32, from_bits(full), words, live);
      words += all.words.stride;
    };
    // A column of the values is a row of `codes`, so a gather brings its next four.
    const VI rows =
        hn::Mul(hn::Min(hn::Iota(kI, 0), hn::Set(kI, static_cast<std::int32_t>(live - 1))),
                hn::Set(kI, static_cast<std::int32_t>(codes.stride / 4)));
    VU four = word(0);
    const auto next_code = [&](std::int64_t r) SPANSTEP_LAMBDA {
      if (r >= all.depth) return word(0);
      const hn::Rebind<std::uint8_t, Floats> bytes;
      if (head.is_keys) return hn::PromoteTo(kU, hn::LoadU(bytes, codes[r] + i));
      const auto* start = reinterpret_cast<const std::uint32_t*>(codes[i]);
      four = r % 4 == 0 ? hn::GatherIndex(kU, start + r / 4, rows) : hn::ShiftRight<8>(four);
      return hn::And(four, word(0xFF));
    };
    VU pending = word(0);
    int held = 0;  // The bits that each half of `pending` holds.
    for (std::int64_t r = 0; r < all.depth; r += 2) {
      const VU even = next_code(r);
      const VU pair = hn::Or(even, hn::ShiftLeft<16>(next_code(r + 1)));
      pending = hn::Or(pending, hn::And(hn::ShiftLeftSame(pair, held), both_halves(held, 16)));
      held += all.bits;
      if (held < 16) continue;
      put(pending);
      held -= 16;
      pending = hn::And(hn::ShiftRightSame(pair, all.bits - held), both_halves(0, held));
    }
    if (held > 0) put(pending);
  }
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
