#include "linalg/integer_kernels.h"

#include "linalg/patch.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

#if defined(SPANSTEP_LEAST_LANES)

namespace {

/// Rounding adds at most sqrt(kRun) / 2 to a norm. By Cauchy-Schwarz, no part of a sum then exceeds
/// the square of that.
constexpr float kLargestNorm = 46300;
constexpr float kLargestValue = 32767;
static_assert(kRun <= 32 * 32 && (kLargestNorm + 16) * (kLargestNorm + 16) < 0x1p31F);

SPANSTEP_INLINE std::int64_t pairs_in_run(const Packed& packed, std::int64_t start) {
  return (least(kRun, packed.depth - start) + 1) / 2;
}

/// The run that begins at depth `start`, of the patch that begins at `line`.
SPANSTEP_INLINE std::int32_t* pairs_of(const Packed& packed, std::int64_t start,
                                       std::int64_t line) {
  return packed.pairs + start / 2 * packed.lines +
         (packed.first_line + line) * pairs_in_run(packed, start);
}

SPANSTEP_INLINE float* units_of(const Packed& packed, std::int64_t start, std::int64_t line) {
  return packed.units + start / kRun * packed.lines + packed.first_line + line;
}

/// A factor in [1, 1 + 1/32) for each line from `first` on. Lines with equal values would otherwise
/// round alike, and their errors add up in one singular value.
SPANSTEP_INLINE V scatter_of(std::int64_t first) {
  const VU number = hn::Iota(kU, static_cast<std::uint32_t>(first));
  const VU mixed = hn::Mul(hn::Mul(number, number), word(0x9E3779B9));
  return from_bits(hn::Or(hn::ShiftRight<14>(mixed), bits_of(splat(1))));
}

/// Rounds `run`, which is [2 * count][kPatch] with a line in each column. `number` is the first
/// line's, and differs from run to run.
SPANSTEP_INLINE void round_run(const float* run, std::int64_t count, std::int64_t number,
                               std::int32_t* pairs, float* units) {
  constexpr int kWidth = kPatch / kLanes;
  const auto for_each_vector = [&](std::int64_t pair, auto body) SPANSTEP_LAMBDA {
    for_each_sum<kWidth, 2>([&](int j, int k) SPANSTEP_LAMBDA {
      body(load(run + (2 * pair + k) * kPatch + j * kLanes), j, k);
    });
  };
  V squares[kWidth][2];
  V largest[kWidth][2];
  V lost[kWidth][2];
  for_each_sum<kWidth, 2>([&](int j, int k) SPANSTEP_LAMBDA {
    squares[j][k] = splat(0x1p-116F);  // More than all that can underflow.
    largest[j][k] = lost[j][k] = hn::Zero(kF);
  });
  for (std::int64_t pair = 0; pair < count; ++pair) {
    for_each_vector(pair, [&](V x, int j, int k) SPANSTEP_LAMBDA {
      squares[j][k] = hn::MulAdd(x, x, squares[j][k]);
      largest[j][k] = hn::Max(largest[j][k], hn::Abs(x));
    });
  }

  V norms[kWidth];
  V scales[kWidth];
#pragma GCC unroll 4
  for (int j = 0; j < kWidth; ++j) {
    norms[j] = hn::Sqrt(hn::Add(squares[j][0], squares[j][1]));
    const V finest =
        hn::Max(hn::Mul(norms[j], splat(1 / kLargestNorm)),
                hn::Mul(hn::Max(largest[j][0], largest[j][1]), splat(1 / kLargestValue)));
    scales[j] = hn::Div(splat(1), hn::Mul(finest, scatter_of(number + j * kLanes)));
  }

  // A sum with this is a whole number, whose low bits are the other term in two's complement.
  const V rounder = splat(0x1.8p23F);
  for (std::int64_t pair = 0; pair < count; ++pair) {
    VU low = word(0);
    for_each_vector(pair, [&](V x, int j, int k) SPANSTEP_LAMBDA {
      const V sum = hn::MulAdd(x, scales[j], rounder);
      const V whole = hn::Sub(sum, rounder);
      lost[j][k] = hn::MulAdd(hn::MulSub(x, scales[j], whole), whole, lost[j][k]);
      if (k == 0) {
        low = hn::And(bits_of(sum), word(0xFFFF));
      } else {
        const VU both = hn::Or(low, hn::ShiftLeft<16>(bits_of(sum)));
        hn::StoreU(hn::BitCast(kI, both), kI, pairs + pair * kPatch + j * kLanes);
      }
    });
  }

  // Equal values all round the same way, and orthogonalizing magnifies the change in length. The
  // unit that fits the integers best restores it.
#pragma GCC unroll 4
  for (int j = 0; j < kWidth; ++j) {
    const V length = hn::Mul(norms[j], scales[j]);
    const V share = hn::Div(hn::Add(lost[j][0], lost[j][1]), hn::Mul(length, length));
    store(hn::Div(hn::Add(share, splat(1)), scales[j]), units + j * kLanes);
  }
}

void pack(const Matrix& matrix, bool of_rows, const Packed& out, const Region& region) {
  SPANSTEP_ASSERT(region.row % kRun == 0 && region.column % kPatch == 0);
  SPANSTEP_ASSERT(out.first_line == 0 && region.column_end <= out.lines);
  const Matrix in = matrix;
  alignas(64) float run[kRun * kPatch];
  for (std::int64_t start = region.row; start < region.row_end; start += kRun) {
    const std::int64_t depth = least(kRun, out.depth - start);
    for (std::int64_t line = region.column; line < region.column_end; line += kPatch) {
      for (std::int64_t k = 0; k < depth; k += kPatch) {
        const Matrix from = {of_rows ? element(in, line, start + k) : element(in, start + k, line),
                             in.stride};
        const Matrix to = {run + k * kPatch, kPatch};
        if (of_rows) {
          fetch_patch(from, kPatch, 0);
          transpose_patch(from, to, 0, 0);
        } else {
          fetch_patch(from, 0, kPatch);
          map_patch(from, to, 0, 0,
                    [](V x, std::int64_t, std::int64_t) SPANSTEP_LAMBDA { return x; });
        }
      }
      if (depth % 2 != 0) std::memset(run + depth * kPatch, 0, kPatch * sizeof(float));
      round_run(run, pairs_in_run(out, start), start + line, pairs_of(out, start, line),
                units_of(out, start, line));
    }
  }
}

/// What the innermost loop needs of a product, for one tile and one run.
struct IntegerPass {
  const std::int32_t* a;
  const std::int32_t* b;
  const float* a_units;
  const float* b_units;
  float* out;
  std::int64_t out_stride;
  std::int64_t pairs;
  bool resumes;
};

/// Adds the products of the halves of `a` and `b`. `upper` is NEON's alone.
template <bool kVnni>
SPANSTEP_HOT inline void add_products(VI a, VI b, VI& sum, VI& upper) {
#if SPANSTEP_LEAST_LANES == 16
  // Highway has this only in a target of its own, for which every kernel would be compiled again.
  if constexpr (kVnni) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return;
  }
#endif
  const hn::Repartition<std::int16_t, Ints> halves;
  const auto add_to = [&](VI addend) SPANSTEP_HOT {
    return hn::ReorderWidenMulAccumulate(kI, hn::BitCast(halves, a), hn::BitCast(halves, b), addend,
                                         upper);
  };
#if HWY_ARCH_X86
  // Left to GCC, the additions wait until all products are there, which spills those, or go through
  // spare registers, which makes the loop a fifth longer.
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(add_to(hn::Zero(kI)).raw));
#else
  sum = add_to(sum);
#endif
}

/// `kRows` rows of `kPatches` patches side by side, with all their sums in registers.
template <bool kVnni, int kRows, int kPatches>
[[gnu::noinline]] void accumulate_pairs(const IntegerPass& pass, std::int64_t first_row) {
  constexpr int kWidth = kPatches * kPatch / kLanes;
  const std::int64_t patch_stride = pass.pairs * kPatch;
  const std::int32_t* a = pass.a + first_row;
  const std::int32_t* b = pass.b;
  VI sums[kRows][kWidth];
  VI upper_sums[kRows][kWidth];
  for_each_sum<kRows, kWidth>([&](int i, int j)
                                  SPANSTEP_HOT { sums[i][j] = upper_sums[i][j] = hn::Zero(kI); });
  const std::int32_t* const end = b + patch_stride;
  do {
    for_each_sum<kRows, kWidth>([&](int i, int j) SPANSTEP_HOT {
      const VI right = hn::LoadU(kI, b + j * kLanes / kPatch * patch_stride + j * kLanes % kPatch);
      add_products<kVnni>(hn::Set(kI, a[i]), right, sums[i][j], upper_sums[i][j]);
    });
    a += kPatch;
    b += kPatch;
  } while (b != end);
  const IntegerPass p = pass;
  for_each_sum<kRows, kWidth>([&](int i, int j) SPANSTEP_HOT {
    float* out = p.out + (first_row + i) * p.out_stride + j * kLanes;
    const V sum = hn::ConvertTo(kF, hn::RearrangeToOddPlusEven(sums[i][j], upper_sums[i][j]));
    store(hn::MulAdd(hn::Mul(sum, load(p.b_units + j * kLanes)), splat(p.a_units[first_row + i]),
                     p.resumes ? load(out) : hn::Zero(kF)),
          out);
  });
}

/// Cuts a tile into runs of rows that fill the register file without spilling.
template <bool kVnni, int kPatches>
SPANSTEP_INLINE void accumulate_integer_tile(const IntegerPass& pass) {
  if constexpr (kLanes == 8) {
    accumulate_pairs<kVnni, 6, kPatches>(pass, 0);
    accumulate_pairs<kVnni, 5, kPatches>(pass, 6);
    accumulate_pairs<kVnni, 5, kPatches>(pass, 11);
  } else {
    constexpr int kRows = kLanes == 16 ? 8 : 2;
    for (std::int64_t i = 0; i < kPatch; i += kRows)
      accumulate_pairs<kVnni, kRows, kPatches>(pass, i);
  }
}

template <bool kVnni>
void multiply_packed(const Product& p, const Packed& a, const Packed& b, const Region& region) {
  assert_valid(p, region);
  SPANSTEP_ASSERT(p.lower == Lower::neither && !p.adds && a.depth == p.depth && b.depth == p.depth);
  for (std::int64_t start = 0; start < p.depth; start += kRun) {
    const std::int64_t end = least(start + kRun, p.depth);
    const auto tile = [&]<int kPatches>(std::int64_t row, std::int64_t column) SPANSTEP_LAMBDA {
      for (std::int64_t j = column; j < column + kPatches * kPatch; j += kPatch) {
        if (end == p.depth && p.addend.data != nullptr) fetch_patch(p.addend, row, j);
        if (end == p.depth && p.symmetric) fetch_patch(p.out, j, row);
        if (start == 0) fetch_patch(p.out, row + kPatch, j);  // What the next tile begins with.
      }
      accumulate_integer_tile<kVnni, kPatches>({pairs_of(a, start, row), pairs_of(b, start, column),
                                                units_of(a, start, row), units_of(b, start, column),
                                                element(p.out, row, column), p.out.stride,
                                                pairs_in_run(a, start), start > 0});
      for (std::int64_t j = column; j < column + kPatches * kPatch; j += kPatch)
        end_pass(p, row, j, end, p.depth);
    };
    for_each_tile(p, region, tile);
  }
  // The two units of an entry and of its mirror image are applied in opposite orders. This makes
  // the patches on the diagonal as symmetric as the rest.
  const std::int64_t end = p.symmetric ? least(region.row_end, region.column_end) : 0;
  for (std::int64_t i = most(region.row, region.column); i < end; ++i) {
    for (std::int64_t j = i - i % kPatch; j < i; ++j) *element(p.out, j, i) = *element(p.out, i, j);
  }
}

}  // namespace

const IntegerKernels kIntegerKernels = {pack, multiply_packed<false>,
                                        multiply_packed<kLanes == 16>};

#else

const IntegerKernels kIntegerKernels = {};

#endif

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
