// Products read packed codes through a window of a few rows, which stays in L1 and serves every
// query. No page is ever decoded whole.
#include "lut/page_kernels.h"

#include "simd/lookup.h"
#include "simd/small_product.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

constexpr std::int64_t kWindowRows = 64;
constexpr std::int64_t kWindowColumns = 128;

/// Eight codes are `bits` bytes. This spreads them to a byte each, halving the runs three times.
SPANSTEP_INLINE std::uint64_t spread_codes(std::uint64_t x, int bits) {
  const auto split = [&](int run, int lane, std::uint64_t every_lane) SPANSTEP_LAMBDA {
    const std::uint64_t mask = ((std::uint64_t{1} << run * bits) - 1) * every_lane;
    x = (x & mask) | (x >> run * bits & mask) << lane;
  };
  split(4, 32, 1);
  split(2, 16, 0x100000001);
  split(1, 8, 0x1000100010001);
  return x;
}

/// Columns [first, first + count) of a row, where `first` is a multiple of `kPad`.
template <TableSize kSize>
SPANSTEP_INLINE void expand_any(const std::uint8_t* row, std::int64_t bytes, int bits,
                                const float* table, std::int64_t first, std::int64_t count,
                                float* out) {
  std::uint8_t codes[kWindowColumns];
  const std::int64_t end = padded(count);
  for (std::int64_t i = 0, at = first / 8 * bits; i < end; i += 8, at += bits) {
    std::uint64_t x = 0;
    if (at + 8 <= bytes) {
      std::memcpy(&x, row + at, 8);
    } else {
      for (std::int64_t j = at; j < bytes; ++j) x |= std::uint64_t{row[j]} << 8 * (j - at);
    }
    x = spread_codes(x, bits);
    std::memcpy(codes + i, &x, 8);
  }
  for (std::int64_t i = 0; i < end; i += kLanes) {
    const auto lanes = hn::LoadU(hn::Rebind<std::uint8_t, Floats>(), codes + i);
    store(look_up<kSize>(table, hn::PromoteTo(kI, lanes)), out + i);
  }
}

#if SPANSTEP_NATIVE_F16
/// 4-bit codes with f16 levels, whose low and high bytes are each one byte shuffle.
class NibbleTable {
 public:
  using Bytes = hn::ScalableTag<std::uint8_t>;
  static constexpr std::int64_t kCodes = hn::MaxLanes(Bytes());

  SPANSTEP_INLINE explicit NibbleTable(const std::uint16_t* levels) {
    alignas(16) std::uint8_t planes[2][16] = {};
    for (int i = 0; i < 16; ++i) {
      planes[0][i] = static_cast<std::uint8_t>(levels[i]);
      planes[1][i] = static_cast<std::uint8_t>(levels[i] >> 8);
    }
    low_ = hn::LoadDup128(Bytes(), planes[0]);
    high_ = hn::LoadDup128(Bytes(), planes[1]);
  }

  /// `kCodes` codes, to f16.
  SPANSTEP_INLINE void expand(const std::uint8_t* from, Float16* halves) const {
    auto* out = reinterpret_cast<std::uint16_t*>(halves);
    const Bytes bytes;
    const hn::ScalableTag<std::uint16_t> pairs;
    const auto wide = hn::PromoteTo(pairs, hn::LoadU(hn::Half<Bytes>(), from));
    const auto codes =
        hn::BitCast(bytes, hn::And(hn::Or(wide, hn::ShiftLeft<4>(wide)), hn::Set(pairs, 0x0F0F)));
    const auto lows = hn::TableLookupBytes(low_, codes);
    const auto highs = hn::TableLookupBytes(high_, codes);
    // Interleaving works within each 128 bits, so the two results take turns.
    store_blocks(pairs, hn::BitCast(pairs, hn::InterleaveLower(bytes, lows, highs)), out);
    store_blocks(pairs, hn::BitCast(pairs, hn::InterleaveUpper(bytes, lows, highs)), out + 8);
  }

 private:
  /// Leaves 128 bits free after each 128.
  template <class Tag, class Vector>
  SPANSTEP_INLINE static void store_blocks(Tag tag, Vector halves, std::uint16_t* out) {
    if constexpr (hn::MaxLanes(Tag()) == 8) {
      hn::StoreU(halves, tag, out);
    } else {
      const hn::Half<Tag> half;
      store_blocks(half, hn::LowerHalf(half, halves), out);
      store_blocks(half, hn::UpperHalf(half, halves), out + hn::MaxLanes(Tag()));
    }
  }

  hn::Vec<Bytes> low_;
  hn::Vec<Bytes> high_;
};
#endif

/// Decodes the codes a window at a time, into float or `Float16`. It calls
/// `fill(codes, column, count, out)` for each row of a window, and then `body(window, row, column)`
/// with the place of the window's first value.
template <class Value, class Fill, class Body>
SPANSTEP_INLINE void slide(const Coded coded, Fill fill, Body body) {
  alignas(64) std::byte memory[kWindowRows * kWindowColumns * sizeof(Value)];
  auto* buffer = reinterpret_cast<Value*>(memory);
  const StridedRows<const std::uint32_t> words = coded.words;
  for (std::int64_t row = 0; row < words.rows; row += kWindowRows) {
    for (std::int64_t column = 0; column < coded.length; column += kWindowColumns) {
      const StridedRows<const Value> window = {buffer, least(kWindowRows, words.rows - row),
                                               least(kWindowColumns, coded.length - column),
                                               kWindowColumns};
      for (std::int64_t r = 0; r < window.rows; ++r) {
        prefetch(words[row + r + kWindowRows]);
        fill(reinterpret_cast<const std::uint8_t*>(words[row + r]), column, window.columns,
             buffer + r * kWindowColumns);
      }
      body(window, row, column);
    }
  }
}

template <class Body>
SPANSTEP_INLINE void for_each_window(const Coded& coded, Body body) {
  const std::int64_t bytes = 4 * coded.words.columns;
#if SPANSTEP_NATIVE_F16
  if (coded.bits == 4 && coded.half_levels != nullptr) {
    const NibbleTable table(coded.half_levels);
    constexpr std::int64_t kRun = NibbleTable::kCodes;
    const auto fill = [&](const std::uint8_t* codes, std::int64_t column, std::int64_t count,
                          Float16* out) SPANSTEP_LAMBDA {
      std::int64_t i = 0;
      for (; i + kRun <= count; i += kRun) table.expand(codes + (column + i) / 2, out + i);
      if (i == count) return;
      std::uint8_t rest[kRun] = {};
      copy_short(rest, codes + (column + i) / 2, bytes - (column + i) / 2);
      table.expand(rest, out + i);
    };
    return slide<Float16>(coded, fill, body);
  }
#endif
  const TableSize size = table_size(1 << coded.bits);
  float small[2 * kLanes] = {};
  if (size != TableSize::many) std::memcpy(small, coded.levels, sizeof(float) << coded.bits);
  const auto fill = [&](const std::uint8_t* codes, std::int64_t column, std::int64_t count,
                        float* out) SPANSTEP_LAMBDA {
    if (size == TableSize::many) {
      expand_any<TableSize::many>(codes, bytes, coded.bits, coded.levels, column, count, out);
    } else if (size == TableSize::two) {
      expand_any<TableSize::two>(codes, bytes, coded.bits, small, column, count, out);
    } else {
      expand_any<TableSize::one>(codes, bytes, coded.bits, small, column, count, out);
    }
  };
  slide<float>(coded, fill, body);
}

void pack(const std::uint8_t* codes, std::int64_t count, int bits, std::uint32_t* words) {
  SPANSTEP_ASSERT(bits >= 1 && bits <= 8);
  std::uint64_t pending = 0;
  int held = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    pending |= std::uint64_t{codes[i]} << held;
    held += bits;
    if (held < 32) continue;
    *words++ = static_cast<std::uint32_t>(pending);
    pending >>= 32;
    held -= 32;
  }
  if (held > 0) *words = static_cast<std::uint32_t>(pending);
}

void expand(const Coded& coded, FloatMatrix out) {
  for_each_window(coded, [&](auto window, std::int64_t row, std::int64_t column) SPANSTEP_LAMBDA {
    for (std::int64_t r = 0; r < window.rows; ++r) {
      float* to = out[row + r] + column;
      for (std::int64_t i = 0; i < window.columns; i += kLanes) {
        const V x = load_floats(window[r] + i);
        i + kLanes <= window.columns ? store(x, to + i)
                                     : store_first(DType::f32, x, to + i, window.columns - i);
      }
    }
  });
}

void mix(const Coded& coded, ConstFloatMatrix weights, FloatMatrix out) {
  for_each_window(coded, [&](auto window, std::int64_t row, std::int64_t column) SPANSTEP_LAMBDA {
    small_product(weights.column_slice(row, window.rows), window,
                  out.column_slice(column, window.columns), Output::add);
  });
}

void score(const Coded& coded, ConstFloatMatrix queries, FloatMatrix out) {
  for_each_window(coded, [&](auto window, std::int64_t row, std::int64_t column) SPANSTEP_LAMBDA {
    const std::int64_t tail = window.columns % kLanes;
    const std::int64_t whole = window.columns - tail;
    for (std::int64_t n = 0; n < queries.rows; ++n) {
      const float* query = queries[n] + column;
      for (std::int64_t r = 0; r < window.rows; ++r) {
        V sum = hn::Zero(kF);
        if (tail > 0)
          sum = first_lanes(hn::Mul(load(query + whole), load_floats(window[r] + whole)), tail);
        for (std::int64_t i = 0; i < whole; i += kLanes)
          sum = hn::MulAdd(load(query + i), load_floats(window[r] + i), sum);
        out[n][row + r] += hn::GetLane(hn::SumOfLanes(kF, sum));
      }
    }
  });
}

}  // namespace

const PageKernels kPageKernels = {pack, expand, mix, score};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
