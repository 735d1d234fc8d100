#include "simd/memory_kernels.h"

#include "simd/convert.h"
#include "simd/transpose.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

SPANSTEP_INLINE char* address(const Lines& lines, std::int64_t line, std::int64_t index) {
  return static_cast<char*>(lines.data) +
         (line * lines.stride + index * lines.step) * size_of(lines.dtype);
}

template <std::int64_t kBytes>
SPANSTEP_INLINE void move_each(const char* from, std::int64_t from_step, char* to,
                               std::int64_t to_step, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_step * kBytes, from + i * from_step * kBytes, kBytes);
  }
}

void move_elements(DType dtype, const void* from, std::int64_t from_step, void* to,
                   std::int64_t to_step, std::int64_t count) {
  const auto* source = static_cast<const char*>(from);
  auto* target = static_cast<char*>(to);
  switch (dtype) {
    case DType::f64:
      return move_each<8>(source, from_step, target, to_step, count);
    case DType::f32:
      return move_each<4>(source, from_step, target, to_step, count);
    case DType::bf16:
    case DType::f16:
      return move_each<2>(source, from_step, target, to_step, count);
    case DType::i8:
      return move_each<1>(source, from_step, target, to_step, count);
  }
}

/// Up to a vector of one line, at any step.
SPANSTEP_INLINE V gather(const Lines& from, std::int64_t line, std::int64_t index,
                         std::int64_t count) {
  const char* start = address(from, line, index);
  if (from.step == 1) {
    return count == kLanes ? load_as(from.dtype, start) : load_first(from.dtype, start, count);
  }
  double buffer[kLanes] = {};
  move_elements(from.dtype, start, from.step, buffer, 1, count);
  return load_as(from.dtype, buffer);
}

SPANSTEP_INLINE void scatter(V x, const Lines& to, std::int64_t line, std::int64_t index,
                             std::int64_t count) {
  char* start = address(to, line, index);
  if (to.step == 1 && count == kLanes) {
    store_as(to.dtype, x, start);
  } else {
    double buffer[kLanes];
    store_as(to.dtype, x, buffer);
    move_elements(to.dtype, buffer, 1, start, to.step, count);
  }
}

/// Part of one line.
void copy_run(const Lines from, const Lines to, std::int64_t line, std::int64_t first,
              std::int64_t end) {
  if (from.dtype != to.dtype) {
    for (std::int64_t i = first; i < end; i += kLanes) {
      const std::int64_t count = least(kLanes, end - i);
      scatter(gather(from, line, i, count), to, line, i, count);
    }
  } else if (from.step == 1 && to.step == 1) {
    std::memcpy(address(to, line, first), address(from, line, first),
                (end - first) * size_of(to.dtype));
  } else {
    move_elements(to.dtype, address(from, line, first), from.step, address(to, line, first),
                  to.step, end - first);
  }
}

/// `from` is contiguous along its lines, and `to` across them.
void transpose(const Lines from, const Lines to, std::int64_t lines, std::int64_t length) {
  constexpr std::int64_t kBand = 16;  // A cache line of `to`.
  const bool floats = from.dtype == DType::f32 && to.dtype == DType::f32;
  for (std::int64_t band = 0; band < lines; band += kBand) {
    const std::int64_t end = least(lines, band + kBand);
    const std::int64_t square_end = floats ? end - (end - band) % kSquare : band;
    const std::int64_t square_length = length - length % kSquare;
    for (std::int64_t i = 0; i < square_length; i += kSquare) {
      for (std::int64_t line = band; line < square_end; line += kSquare) {
        transpose_square(reinterpret_cast<const float*>(address(from, line, i)), from.stride,
                         reinterpret_cast<float*>(address(to, line, i)), to.step);
      }
    }
    for (std::int64_t line = square_length < length ? band : square_end; line < end; ++line) {
      copy_run(from, to, line, line < square_end ? square_length : 0, length);
    }
  }
}

SPANSTEP_INLINE Lines crosswise(const Lines& lines) {
  return {lines.data, lines.dtype, lines.step, lines.stride};
}

void copy(const Lines& from, const Lines& to, std::int64_t lines, std::int64_t length) {
  SPANSTEP_ASSERT(lines >= 0 && length >= 0);
  if (from.step == 1 && to.step != 1 && to.stride == 1) {
    transpose(from, to, lines, length);
  } else if (to.step == 1 && from.step != 1 && from.stride == 1) {
    transpose(crosswise(from), crosswise(to), length, lines);
  } else {
    for (std::int64_t line = 0; line < lines; ++line) copy_run(from, to, line, 0, length);
  }
}

double sum_double_squares(const Lines values, std::int64_t lines, std::int64_t length) {
  const std::int64_t whole = values.step == 1 ? length - length % kLanes : 0;
  Wide sums;
  double rest = 0;
  for (std::int64_t line = 0; line < lines; ++line) {
    const auto* start = reinterpret_cast<const double*>(address(values, line, 0));
    for (std::int64_t i = 0; i < whole; i += kLanes) {
      Wide x;
      for (int k = 0; k < Wide::kParts; ++k)
        x.parts[k] = hn::LoadU(kD, start + i + k * Wide::kPartLanes);
      sums.add_square(x);
    }
    for (std::int64_t i = whole; i < length; ++i)
      rest += start[i * values.step] * start[i * values.step];
  }
  return sums.total() + rest;
}

/// Reads each value once. The four quarters of a line are summed side by side, which hides the
/// latency of the additions and keeps more reads in flight than one stream does.
double sum_squares(const Lines& source, std::int64_t lines, std::int64_t length) {
  constexpr std::int64_t kSums = 4;
  const Lines values = source;
  if (values.dtype == DType::f64) return sum_double_squares(values, lines, length);
  const std::int64_t bytes = size_of(values.dtype);
  const std::int64_t unrolled = values.step == 1 ? length - length % (kSums * kLanes) : 0;
  const std::int64_t quarter = unrolled / kSums;
  Wide sums[kSums];
  for (std::int64_t line = 0; line < lines; ++line) {
    const char* start = address(values, line, 0);
    for (std::int64_t i = 0; i < quarter; i += kLanes) {
#pragma GCC unroll 4
      for (std::int64_t k = 0; k < kSums; ++k) {
        sums[k].add_square(Wide(load_as(values.dtype, start + (i + k * quarter) * bytes)));
      }
    }
    for (std::int64_t i = unrolled; i < length; i += kLanes) {
      sums[0].add_square(Wide(gather(values, line, i, least(kLanes, length - i))));
    }
  }
  for (std::int64_t k = 1; k < kSums; ++k) sums[0].add(sums[k]);
  return sums[0].total();
}

void mean_of_lines(const Lines& source, std::int64_t lines, std::int64_t length, float* mean) {
  SPANSTEP_ASSERT(source.dtype == DType::f32 && source.step == 1 && length % 16 == 0);
  const Lines values = source;
  const auto* first = static_cast<const float*>(values.data);
  const V count = splat(static_cast<float>(lines));
  for (std::int64_t i = 0; i < length; i += kLanes) {
    V sum = load(first + i);
    for (std::int64_t line = 1; line < lines; ++line) {
      sum = hn::Add(sum, load(first + line * values.stride + i));
    }
    store(hn::Div(sum, count), mean + i);
  }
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

const MemoryKernels kMemoryKernels = {copy, sum_squares, mean_of_lines, saturate};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
