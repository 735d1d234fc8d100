// Packed codes: writing them, reading them, and products with them. `KvLane` has their layout.
//
// A product expands a strip of codes into L1, where it serves every row of weights. Levels that are
// whole multiples of a unit become 16-bit integers, and so do the weights: one instruction then
// multiplies two rows of codes and adds them, and the sums are exact.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

/// Products take the depth in runs of this many codes, which start on a word at every width.
constexpr std::int64_t kRun = 128;

/// Some rows and columns of a lane's codes.
struct Codes {
  SPANSTEP_INLINE explicit Codes(const KvLane& lane)
      : words(lane.codes),
        bits(lane.levels->bits),
        depth(lane.is_keys ? lane.dim : lane.tokens),
        length(lane.is_keys ? lane.tokens : lane.dim),
        stride(length) {}

  [[nodiscard]] SPANSTEP_INLINE Codes run(std::int64_t first) const {
    Codes part = *this;
    part.words += first / 32 * bits * stride;
    part.depth = least(kRun, depth - first);
    return part;
  }
  [[nodiscard]] SPANSTEP_INLINE Codes columns(std::int64_t first, std::int64_t count) const {
    Codes part = *this;
    part.words += first;
    part.length = least(count, length - first);
    return part;
  }

  std::uint32_t* words;
  int bits;
  std::int64_t depth;
  std::int64_t length;
  std::int64_t stride;  ///< From word to word of a column.
};

/// Bits [from, to) of both halves of a word.
SPANSTEP_INLINE VU both_halves(int from, int to) {
  return word(((1U << to) - (1U << from)) * 0x10001U);
}

/// Of a vector of columns: code 2 * `pair` in each word's low half, and the next in its high half.
SPANSTEP_INLINE VU code_pair(const std::uint32_t* words, std::int64_t stride, int bits, int pair) {
  const int skipped = pair * bits % 16;
  const int own = least(bits, 16 - skipped);
  words += pair * bits / 16 * stride;
  const VU low = hn::And(hn::ShiftRightSame(hn::LoadU(kU, words), skipped), both_halves(0, own));
  if (own == bits) return low;
  const VU next = hn::ShiftLeftSame(hn::LoadU(kU, words + stride), own);
  return hn::Or(low, hn::And(next, both_halves(own, bits)));
}

template <TableSize kSize>
void expand_by(const Codes codes, const float* table, const KvRows out) {
  for (int r = 0; r < codes.depth; r += 2) {
    float* row = out.data + r * out.stride;
    for (std::int64_t i = 0; i < codes.length; i += kLanes) {
      const VU pair = code_pair(codes.words + i, codes.stride, codes.bits, r / 2);
      store(look_up<kSize>(table, hn::BitCast(kI, hn::And(pair, word(0xFFFF)))), row + i);
      if (r + 1 < codes.depth)
        store(look_up<kSize>(table, hn::BitCast(kI, hn::ShiftRight<16>(pair))),
              row + out.stride + i);
    }
  }
}

void expand_floats(const Codes& codes, const KvLevels& levels, const KvRows& out) {
  const TableSize size = table_size(1 << levels.bits);
  if (size == TableSize::one) expand_by<TableSize::one>(codes, levels.table, out);
  if (size == TableSize::two) expand_by<TableSize::two>(codes, levels.table, out);
  if (size == TableSize::many) expand_by<TableSize::many>(codes, levels.table, out);
}

/// For any levels, on any target.
[[gnu::noinline]] void multiply_floats(const KvRows& weights, const Codes& run,
                                       const KvLevels& levels, const KvRows& out, bool add) {
  constexpr std::int64_t kColumns = 2 * kPad;
  alignas(64) float strip[kRun * kColumns];
  for (std::int64_t i = 0; i < run.length; i += kColumns) {
    const Codes part = run.columns(i, kColumns);
    expand_floats(part, levels, {strip, kColumns});
    multiply({weights.data, weights.stride, 1}, {strip, kColumns, part.depth, part.length},
             {out.data + i, out.stride, out.count}, add);
  }
}

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128

constexpr hn::ScalableTag<std::int16_t> kP;
using VP = hn::Vec<hn::ScalableTag<std::int16_t>>;

/// A strip is [pairs of rows, 2 vectors].
constexpr std::int64_t kStripStride = 4 * kLanes;

/// Fills one vector of a strip with the multiples that `KvLevels` describes.
template <int kBits>
void expand_integers(const Codes& codes, const KvLevels& levels, std::int16_t* strip) {
  const hn::ScalableTag<std::uint8_t> bytes;
  const auto table = hn::LoadDup128(bytes, levels.bytes);
  const VP slope = hn::Set(kP, levels.slope);
  const std::int64_t stride = codes.stride;
  const std::uint32_t* words = codes.words;
  const auto put = [&](int pair) SPANSTEP_LAMBDA {
    const VU two = code_pair(words, stride, kBits, pair);
    VP multiple;
    if constexpr (kBits <= 4) {
      // Each half's high byte looks up entry 0, which is 0.
      multiple = hn::Sub(hn::BitCast(kP, hn::TableLookupBytes(table, hn::BitCast(bytes, two))),
                         hn::Set(kP, KvLevels::kByteZero));
    } else {
      const VP t = hn::Add(hn::ShiftLeft<16 - kBits>(hn::BitCast(kP, two)),
                           hn::Set(kP, (1 << (15 - kBits)) - 32768));
      const VP square = hn::MulHigh(t, t);
      multiple = hn::ShiftRight<1>(hn::MulHigh(t, hn::Add(hn::MulHigh(square, square), slope)));
    }
    hn::Store(multiple, kP, strip + pair * kStripStride);
  };
  // Sixteen pairs are `kBits` whole words, so their shifts and masks are constants.
  std::int64_t pairs = (codes.depth + 1) / 2;
  for (; pairs >= 16; pairs -= 16, words += kBits * stride, strip += 16 * kStripStride)
    unrolled<16>(put);
  for (int pair = 0; pair < pairs; ++pair) put(pair);
}

/// Rows of weights, as multiples of a unit for each.
struct IntegerRows {
  alignas(64) std::int16_t multiples[kBatchRows][kRun];
  float units[kBatchRows];  ///< Of a product's sums, so with the levels' unit in it.
};

/// Takes the finest unit under which the weights fit 16 bits, and any sum of products 32.
SPANSTEP_INLINE void round_weights(const KvRows weights, std::int64_t depth, const KvLevels& levels,
                                   IntegerRows& rounded) {
  const float per_total = -levels.table[0] / levels.unit * (1.001F / 0x1p31F);
  const std::int64_t last = (depth - 1) / kLanes * kLanes;
  for (std::int64_t n = 0; n < weights.count; ++n) {
    const float* row = weights.data + n * weights.stride;
    const V tail = first_lanes(load(row + last), depth - last);
    V peak = hn::Abs(tail);
    V total = peak;
    for (std::int64_t r = 0; r < last; r += kLanes) {
      const V size = hn::Abs(load(row + r));
      peak = hn::Max(peak, size);
      total = hn::Add(total, size);
    }
    const V by_peak = hn::MulAdd(hn::MaxOfLanes(kF, peak), splat(1.0F / 32767), splat(1e-37F));
    const V by_total = hn::Mul(hn::SumOfLanes(kF, total), splat(per_total));
    // A weight that has overflowed leaves a unit of NaN.
    const V unit = hn::MulAdd(by_total, splat(0), hn::Max(by_peak, by_total));
    const V inverse = hn::Div(splat(1), unit);
    const auto put = [&](V x, std::int64_t r) SPANSTEP_LAMBDA {
      const hn::Rebind<std::int16_t, Floats> narrow;
      // The sum's low bits are the nearest integer.
      const VI whole = hn::Sub(hn::BitCast(kI, hn::MulAdd(x, inverse, splat(0x1.8p23F))),
                               hn::BitCast(kI, splat(0x1.8p23F)));
      hn::Store(hn::DemoteTo(narrow, whole), narrow, rounded.multiples[n] + r);
    };
    for (std::int64_t r = 0; r < last; r += kLanes) put(load(row + r), r);
    put(tail, last);
    rounded.units[n] = hn::GetLane(unit) * levels.unit;
  }
}

template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_strip(const IntegerRows& weights, std::int64_t first,
                                      const std::int16_t* strip, std::int64_t depth,
                                      const KvRows& out, bool add) {
  VI sums[kRows * kVectors];
  VI spares[kRows * kVectors];  // Targets that do not add a pair's products keep two sums.
  unrolled<kRows * kVectors>([&](int i) SPANSTEP_LAMBDA { sums[i] = spares[i] = hn::Zero(kI); });
  const std::int16_t* row = weights.multiples[first];
#pragma GCC unroll 2  // Or else GCC copies every sum in every turn.
  for (const std::int16_t* end = row + depth; row < end; row += 2, strip += kStripStride) {
    unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
      std::int32_t pair;
      std::memcpy(&pair, row + n * kRun, sizeof pair);
      unrolled<kVectors>([&](int j) SPANSTEP_LAMBDA {
        const int i = n * kVectors + j;
        sums[i] =
            hn::ReorderWidenMulAccumulate(kI, hn::BitCast(kP, hn::Set(kI, pair)),
                                          hn::Load(kP, strip + 2 * j * kLanes), sums[i], spares[i]);
      });
    });
  }
  const KvRows to = out;
  unrolled<kRows * kVectors>([&](int i) SPANSTEP_LAMBDA {
    const std::int64_t n = first + i / kVectors;
    float* at = to.data + n * to.stride + i % kVectors * kLanes;
    const V sum = hn::ConvertTo(kF, hn::RearrangeToOddPlusEven(sums[i], spares[i]));
    store(hn::MulAdd(sum, splat(weights.units[n]), add ? load(at) : hn::Zero(kF)), at);
  });
}

template <int kVectors>
SPANSTEP_INLINE void multiply_rows(const IntegerRows& weights, const std::int16_t* strip,
                                   std::int64_t depth, const KvRows& out, bool add) {
  std::int64_t n = 0;
  for (; n + 4 <= out.count; n += 4)
    multiply_strip<4, kVectors>(weights, n, strip, depth, out, add);
  if (out.count - n == 3) multiply_strip<3, kVectors>(weights, n, strip, depth, out, add);
  if (out.count - n == 2) multiply_strip<2, kVectors>(weights, n, strip, depth, out, add);
  if (out.count - n == 1) multiply_strip<1, kVectors>(weights, n, strip, depth, out, add);
}

/// Prefetches as many words from `upcoming` on as the run has.
[[gnu::noinline]] void multiply_integers(const KvRows& weights, const Codes& run,
                                         const KvLevels& levels, const std::uint32_t* upcoming,
                                         const KvRows& out, bool add) {
  constexpr decltype(&expand_integers<1>) kByBits[] = {
      expand_integers<1>, expand_integers<2>, expand_integers<3>, expand_integers<4>,
      expand_integers<5>, expand_integers<6>, expand_integers<7>, expand_integers<8>};
  IntegerRows rounded;
  round_weights(weights, run.depth, levels, rounded);
  alignas(64) std::int16_t strip[kRun / 2 * kStripStride];
  const std::int64_t words = ((run.depth + 1) / 2 * run.bits + 15) / 16;
  for (std::int64_t i = 0; i < run.length; i += 2 * kLanes) {
    const int vectors = i + kLanes < run.length ? 2 : 1;
    for (int j = 0; j < vectors; ++j) {
      const std::int64_t column = i + j * kLanes;
      for (std::int64_t at = column * words; at < (column + kLanes) * words; at += 16)
        prefetch(upcoming + at);
      kByBits[run.bits - 1](run.columns(column, kLanes), levels, strip + 2 * j * kLanes);
    }
    const KvRows to = {out.data + i, out.stride, out.count};
    vectors == 2 ? multiply_rows<2>(rounded, strip, run.depth, to, add)
                 : multiply_rows<1>(rounded, strip, run.depth, to, add);
  }
}

#endif

}  // namespace

void multiply_codes(const KvRows& weights, const KvLane& lane, const KvRows& out) {
  const Codes all(lane);
  for (std::int64_t first = 0; first < all.depth; first += kRun) {
    const Codes run = all.run(first);
    const KvRows part = {weights.data + first, weights.stride, weights.count};
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
    if (lane.levels->unit > 0) {
      const Codes next(lane.next != nullptr ? *lane.next : lane);
      multiply_integers(part, run, *lane.levels, next.run(first).words, out, first > 0);
      continue;
    }
#endif
    multiply_floats(part, run, *lane.levels, out, first > 0);
  }
}

void expand(const KvLane& lane, const KvRows& out) {
  expand_floats(Codes(lane), *lane.levels, out);
}

void pack(const std::uint8_t* codes, std::int64_t stride, const KvLane& lane) {
  const Codes all(lane);
  for (std::int64_t i = 0; i < all.length; i += kLanes) {
    const std::int64_t live = least(kLanes, all.length - i);
    std::uint32_t* words = all.words + i;
    const auto put = [&](VU full) SPANSTEP_LAMBDA {
      live == kLanes ? hn::StoreU(full, kU, words)
                     : store_first(DType::f32, from_bits(full), words, live);
      words += all.stride;
    };
    // A column of the values is a row of `codes`, so a gather brings its next four.
    const VI rows =
        hn::Mul(hn::Min(hn::Iota(kI, 0), hn::Set(kI, static_cast<std::int32_t>(live - 1))),
                hn::Set(kI, static_cast<std::int32_t>(stride / 4)));
    VU four = word(0);
    const auto next_code = [&](std::int64_t r) SPANSTEP_LAMBDA {
      if (r >= all.depth) return word(0);
      const hn::Rebind<std::uint8_t, Floats> bytes;
      if (lane.is_keys) return hn::PromoteTo(kU, hn::LoadU(bytes, codes + r * stride + i));
      const auto* start = reinterpret_cast<const std::uint32_t*>(codes + i * stride);
      four = r % 4 == 0 ? hn::GatherIndex(kU, start + r / 4, rows) : hn::ShiftRight<8>(four);
      return hn::And(four, word(0xFF));
    };
    VU pending = word(0);
    int held = 0;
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
