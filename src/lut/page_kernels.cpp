// Products read packed codes through a window of a few rows, which stays in L1 and serves every
// query. No page is ever decoded whole.
#include "lut/page_kernels.h"

#include "simd/convert.h"
#include "simd/lookup.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

constexpr std::int64_t kWindowRows = 64;
constexpr std::int64_t kWindowColumns = 128;

SPANSTEP_INLINE std::int64_t row_bytes(std::int64_t length, int bits) {
  return (length * bits + 31) / 32 * 4;
}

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
  const std::int64_t end = (count + kPad - 1) / kPad * kPad;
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
  SPANSTEP_INLINE void expand(const std::uint8_t* from, std::uint16_t* out) const {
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

/// `Value` is float, or the bits of an f16.
template <class Value>
struct Window {
  const Value* values;
  std::int64_t stride;
  std::int64_t row;  ///< Of its first value, within the whole.
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;
};

SPANSTEP_INLINE V load_value(const float* from) { return load(from); }
[[maybe_unused]] SPANSTEP_INLINE V load_value(const std::uint16_t* from) { return load_f16(from); }

/// Calls `fill(codes, column, count, out)` for each row of a window, and then `body(window)`.
template <class Value, class Fill, class Body>
SPANSTEP_INLINE void slide(const Coded coded, Fill fill, Body body) {
  alignas(64) Value buffer[kWindowRows * kWindowColumns];
  for (std::int64_t row = 0; row < coded.rows; row += kWindowRows) {
    for (std::int64_t column = 0; column < coded.length; column += kWindowColumns) {
      const Window<Value> w = {buffer,
                               kWindowColumns,
                               row,
                               column,
                               least(kWindowRows, coded.rows - row),
                               least(kWindowColumns, coded.length - column)};
      const auto* codes = static_cast<const std::uint8_t*>(coded.data) + 4 * row * coded.stride;
      for (std::int64_t r = 0; r < w.rows; ++r, codes += 4 * coded.stride) {
        prefetch(codes + 4 * kWindowRows * coded.stride);
        fill(codes, column, w.columns, buffer + r * kWindowColumns);
      }
      body(w);
    }
  }
}

template <class Body>
SPANSTEP_INLINE void for_each_window(const Coded& coded, Body body) {
  if (coded.bits == 0) {
    return body(Window<float>{static_cast<const float*>(coded.data), coded.stride, 0, 0, coded.rows,
                              coded.length});
  }
  const std::int64_t bytes = row_bytes(coded.length, coded.bits);
#if SPANSTEP_NATIVE_F16
  if (coded.bits == 4 && coded.half_levels != nullptr) {
    const NibbleTable table(coded.half_levels);
    constexpr std::int64_t kRun = NibbleTable::kCodes;
    const auto fill = [&](const std::uint8_t* codes, std::int64_t column, std::int64_t count,
                          std::uint16_t* out) SPANSTEP_LAMBDA {
      std::int64_t i = 0;
      for (; i + kRun <= count; i += kRun) table.expand(codes + (column + i) / 2, out + i);
      if (i == count) return;
      std::uint8_t rest[kRun] = {};
      copy_short(rest, codes + (column + i) / 2, bytes - (column + i) / 2);
      table.expand(rest, out + i);
    };
    return slide<std::uint16_t>(coded, fill, body);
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

/// `kCount` outputs by `kVectors` vectors, with their sums in registers.
template <int kCount, int kVectors, class Value>
SPANSTEP_INLINE void mix_tile(const Value* values, std::int64_t stride, std::int64_t rows,
                              Factors weights, float* out, std::int64_t out_stride) {
  V sums[kCount][kVectors];
  const auto each_sum = [&](auto action) SPANSTEP_LAMBDA {
#pragma GCC unroll 4
    for (int n = 0; n < kCount; ++n) {
#pragma GCC unroll 16
      for (int j = 0; j < kVectors; ++j) action(sums[n][j], n, j * kLanes);
    }
  };
  each_sum([&](V& sum, int n, std::int64_t j)
               SPANSTEP_LAMBDA { sum = load(out + n * out_stride + j); });
  for (; rows > 0; --rows, values += stride, weights.data += weights.column_stride) {
    each_sum([&](V& sum, int n, std::int64_t j) SPANSTEP_LAMBDA {
      sum = hn::MulAdd(splat(weights.data[n * weights.row_stride]), load_value(values + j), sum);
    });
  }
  each_sum([&](V& sum, int n, std::int64_t j)
               SPANSTEP_LAMBDA { store(sum, out + n * out_stride + j); });
}

/// Eight or so sums at a time hide the latency of their additions.
template <int kCount, class Value>
[[gnu::noinline]] void mix_window(const Window<Value> w, const Factors weights, float* out,
                                  std::int64_t out_stride) {
  constexpr int kWide = kCount > 2 ? 2 : 8 / kCount;
  std::int64_t i = 0;
  for (; i + kWide * kLanes <= w.columns; i += kWide * kLanes) {
    mix_tile<kCount, kWide>(w.values + i, w.stride, w.rows, weights, out + i, out_stride);
  }
  for (; i < w.columns; i += kLanes)
    mix_tile<kCount, 1>(w.values + i, w.stride, w.rows, weights, out + i, out_stride);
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

void expand(const Coded& coded, float* out, std::int64_t out_stride) {
  for_each_window(coded, [&](const auto& w) SPANSTEP_LAMBDA {
    for (std::int64_t r = 0; r < w.rows; ++r) {
      float* to = out + (w.row + r) * out_stride + w.column;
      for (std::int64_t i = 0; i < w.columns; i += kLanes) {
        const V x = load_value(w.values + r * w.stride + i);
        i + kLanes <= w.columns ? store(x, to + i)
                                : store_first(DType::f32, x, to + i, w.columns - i);
      }
    }
  });
}

void mix(const Coded& coded, const Factors& weights, std::int64_t count, float* out,
         std::int64_t out_stride) {
  for_each_window(coded, [&](const auto& w) SPANSTEP_LAMBDA {
    for (std::int64_t n = 0; n < count; n += 4) {
      const Factors part = {weights.data + n * weights.row_stride + w.row * weights.column_stride,
                            weights.row_stride, weights.column_stride};
      float* to = out + n * out_stride + w.column;
      if (count - n >= 4) mix_window<4>(w, part, to, out_stride);
      if (count - n == 3) mix_window<3>(w, part, to, out_stride);
      if (count - n == 2) mix_window<2>(w, part, to, out_stride);
      if (count - n == 1) mix_window<1>(w, part, to, out_stride);
    }
  });
}

void score(const Coded& coded, const Factors& queries, std::int64_t count, float* out,
           std::int64_t out_stride) {
  SPANSTEP_ASSERT(queries.column_stride == 1);
  for_each_window(coded, [&](const auto& w) SPANSTEP_LAMBDA {
    const std::int64_t whole = w.columns - w.columns % kLanes;
    for (std::int64_t n = 0; n < count; ++n) {
      const float* query = queries.data + n * queries.row_stride + w.column;
      for (std::int64_t r = 0; r < w.rows; ++r) {
        const auto* row = w.values + r * w.stride;
        V sum = hn::Zero(kF);
        if (whole < w.columns)
          sum =
              first_lanes(hn::Mul(load(query + whole), load_value(row + whole)), w.columns - whole);
        for (std::int64_t i = 0; i < whole; i += kLanes)
          sum = hn::MulAdd(load(query + i), load_value(row + i), sum);
        out[n * out_stride + w.row + r] += hn::GetLane(hn::SumOfLanes(kF, sum));
      }
    }
  });
}

void saturate(float* values, std::int64_t count, DType dtype) {
  const float limit = dtype == DType::f16    ? 65504
                      : dtype == DType::bf16 ? 0x1.FEp127F
                                             : 0x1.FFFFFEp127F;
  const auto clamp = [&](V x) SPANSTEP_LAMBDA {
    return hn::Min(hn::Max(x, splat(-limit)), splat(limit));
  };
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(clamp(load(values + i)), values + i);
  for (; i < count; ++i) values[i] = least(most(values[i], -limit), limit);
}

}  // namespace

const PageKernels kPageKernels = {pack, expand, mix, score, saturate};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
