// Products read packed codes through a window of a few rows, which stays in L1 and serves every
// query. No page is ever decoded whole.
#include "kernels/packed.h"

#include "kernels/convert.h"
#include "kernels/lookup.h"

namespace spanstep::kernels::SPANSTEP_ISA {
namespace {

constexpr std::int64_t kWindowRows = 32;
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
    for (int i = 0; levels != nullptr && i < 16; ++i) {
      planes[0][i] = static_cast<std::uint8_t>(levels[i]);
      planes[1][i] = static_cast<std::uint8_t>(levels[i] >> 8);
    }
    low_ = hn::LoadDup128(Bytes(), planes[0]);
    high_ = hn::LoadDup128(Bytes(), planes[1]);
  }

  SPANSTEP_INLINE void expand(const std::uint8_t* from, float* out) const {
    const Bytes bytes;
    const hn::ScalableTag<std::uint16_t> pairs;
    const auto wide = hn::PromoteTo(pairs, hn::LoadU(hn::Half<Bytes>(), from));
    const auto codes =
        hn::BitCast(bytes, hn::And(hn::Or(wide, hn::ShiftLeft<4>(wide)), hn::Set(pairs, 0x0F0F)));
    const auto widen = [&](auto plane) SPANSTEP_LAMBDA {
      const hn::Half<Bytes> half;
      const auto lows = hn::PromoteTo(pairs, plane(half, hn::TableLookupBytes(low_, codes)));
      const auto highs = hn::PromoteTo(pairs, plane(half, hn::TableLookupBytes(high_, codes)));
      return hn::Or(lows, hn::ShiftLeft<8>(highs));
    };
    std::uint16_t halves[kCodes];
    if constexpr (kLanes <= 8) {
      // Interleaving works within 128 bits, so with 256 the middle two vectors change places.
      const auto lows = hn::TableLookupBytes(low_, codes);
      const auto highs = hn::TableLookupBytes(high_, codes);
      hn::StoreU(hn::BitCast(pairs, hn::InterleaveLower(bytes, lows, highs)), pairs, halves);
      hn::StoreU(hn::BitCast(pairs, hn::InterleaveUpper(bytes, lows, highs)), pairs,
                 halves + kCodes / 2);
    } else {
      hn::StoreU(widen([](auto half, auto v) { return hn::LowerHalf(half, v); }), pairs, halves);
      hn::StoreU(widen([](auto half, auto v) { return hn::UpperHalf(half, v); }), pairs,
                 halves + kCodes / 2);
    }
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
      const int place = kLanes == 8 && (k == 1 || k == 2) ? 3 - k : k;
      store(load_f16(halves + k * kLanes), out + place * kLanes);
    }
  }

 private:
  hn::Vec<Bytes> low_;
  hn::Vec<Bytes> high_;
};
#endif

struct Window {
  const float* values;
  std::int64_t stride;
  std::int64_t row;  ///< Of its first value, within the whole.
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;
};

template <class Body>
SPANSTEP_INLINE void for_each_window(const Coded coded, Body body) {
  alignas(64) float buffer[kWindowRows * kWindowColumns];
  const TableSize size = table_size(1 << coded.bits);
  float small[2 * kLanes] = {};
  if (coded.bits > 0 && size != TableSize::many)
    std::memcpy(small, coded.levels, sizeof(float) << coded.bits);
  const std::int64_t bytes = row_bytes(coded.length, coded.bits);
#if SPANSTEP_NATIVE_F16
  const std::uint16_t* nibble_levels = coded.bits == 4 ? coded.half_levels : nullptr;
  const NibbleTable nibbles(nibble_levels);
#endif
  for (std::int64_t row = 0; row < coded.rows; row += kWindowRows) {
    for (std::int64_t column = 0; column < coded.length; column += kWindowColumns) {
      Window window = {buffer,
                       kWindowColumns,
                       row,
                       column,
                       least(kWindowRows, coded.rows - row),
                       least(kWindowColumns, coded.length - column)};
      if (coded.bits == 0) {
        window.values = static_cast<const float*>(coded.data) + row * coded.stride + column;
        window.stride = coded.stride;
      }
      for (std::int64_t r = 0; coded.bits > 0 && r < window.rows; ++r) {
        const auto* codes =
            static_cast<const std::uint8_t*>(coded.data) + 4 * (row + r) * coded.stride;
        prefetch(codes + 4 * kWindowRows * coded.stride);
        float* out = buffer + r * kWindowColumns;
        std::int64_t i = 0;
#if SPANSTEP_NATIVE_F16
        for (; nibble_levels != nullptr && i + NibbleTable::kCodes <= window.columns;
             i += NibbleTable::kCodes) {
          nibbles.expand(codes + (column + i) / 2, out + i);
        }
#endif
        if (i == window.columns) continue;
        if (size == TableSize::many) {
          expand_any<TableSize::many>(codes, bytes, coded.bits, coded.levels, column + i,
                                      window.columns - i, out + i);
        } else if (size == TableSize::two) {
          expand_any<TableSize::two>(codes, bytes, coded.bits, small, column + i,
                                     window.columns - i, out + i);
        } else {
          expand_any<TableSize::one>(codes, bytes, coded.bits, small, column + i,
                                     window.columns - i, out + i);
        }
      }
      body(window);
    }
  }
}

/// `kCount` outputs by `kVectors` vectors, with their sums in registers.
template <int kCount, int kVectors>
SPANSTEP_INLINE void mix_tile(const float* values, std::int64_t stride, std::int64_t rows,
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
      sum = hn::MulAdd(splat(weights.data[n * weights.row_stride]), load(values + j), sum);
    });
  }
  each_sum([&](V& sum, int n, std::int64_t j)
               SPANSTEP_LAMBDA { store(sum, out + n * out_stride + j); });
}

/// Eight or so sums at a time hide the latency of their additions.
template <int kCount>
[[gnu::noinline]] void mix_window(const Window w, const Factors weights, float* out,
                                  std::int64_t out_stride) {
  constexpr int kWide = kCount == 1 ? 8 : (kCount == 4 ? 2 : 4);
  std::int64_t i = 0;
  for (; i + kWide * kLanes <= w.columns; i += kWide * kLanes) {
    mix_tile<kCount, kCount == 3 ? 2 : kWide>(w.values + i, w.stride, w.rows, weights, out + i,
                                              out_stride);
    if (kCount == 3)
      mix_tile<3, 2>(w.values + i + 2 * kLanes, w.stride, w.rows, weights, out + i + 2 * kLanes,
                     out_stride);
  }
  for (; i < w.columns; i += kLanes)
    mix_tile<kCount, 1>(w.values + i, w.stride, w.rows, weights, out + i, out_stride);
}

}  // namespace

void pack(const std::uint8_t* codes, std::int64_t count, int bits, std::uint32_t* words) {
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
  for_each_window(coded, [&](const Window& w) SPANSTEP_LAMBDA {
    for (std::int64_t r = 0; r < w.rows; ++r) {
      std::memcpy(out + (w.row + r) * out_stride + w.column, w.values + r * w.stride,
                  w.columns * sizeof(float));
    }
  });
}

void mix(const Coded& coded, const Factors& weights, std::int64_t count, float* out,
         std::int64_t out_stride) {
  constexpr decltype(&mix_window<1>) kByCount[] = {mix_window<1>, mix_window<2>, mix_window<3>,
                                                   mix_window<4>};
  for_each_window(coded, [&](const Window& w) SPANSTEP_LAMBDA {
    for (std::int64_t n = 0; n < count; n += 4) {
      const Factors part = {weights.data + n * weights.row_stride + w.row * weights.column_stride,
                            weights.row_stride, weights.column_stride};
      kByCount[least<std::int64_t>(4, count - n) - 1](w, part, out + n * out_stride + w.column,
                                                      out_stride);
    }
  });
}

void score(const Coded& coded, const Factors& queries, std::int64_t count, float* out,
           std::int64_t out_stride) {
  for_each_window(coded, [&](const Window& w) SPANSTEP_LAMBDA {
    const std::int64_t whole = w.columns - w.columns % kLanes;
    for (std::int64_t n = 0; n < count; ++n) {
      const float* query = queries.data + n * queries.row_stride + w.column;
      for (std::int64_t r = 0; r < w.rows; ++r) {
        const float* row = w.values + r * w.stride;
        V sum = hn::Zero(kF);
        if (whole < w.columns)
          sum = first_lanes(hn::Mul(load(query + whole), load(row + whole)), w.columns - whole);
        for (std::int64_t i = 0; i < whole; i += kLanes)
          sum = hn::MulAdd(load(query + i), load(row + i), sum);
        out[n * out_stride + w.row + r] += hn::GetLane(hn::SumOfLanes(kF, sum));
      }
    }
  });
}

}  // namespace spanstep::kernels::SPANSTEP_ISA
