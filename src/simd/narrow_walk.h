// Runs a float32 kernel on moments of 8 bits, a strip at a time, so that they are floats only in
// L1.
#pragma once

#include "simd/line.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// Calls `kernel(strip)` for strips of a block's lines. `reads_weights` says whether it does.
template <class Kernel>
[[gnu::noinline]] void walk_narrow(const Block& block, bool reads_weights, Kernel kernel) {
  SPANSTEP_ASSERT(block.narrow_count > 0 && block.moment_type == DType::f32);
  WideStrip wide;
  Block strip = block;
  strip.lines = 1;
  strip.narrow_count = 0;
  for (int k = 0; k < block.narrow_count; ++k) strip.state[k] = wide.moments[k];
  for (std::int64_t line = 0; line < block.lines; ++line) {
    for (std::int64_t first = 0; first < block.length; first += WideStrip::kLength) {
      const auto here = [&](void* start, std::int64_t stride, std::int64_t width) SPANSTEP_LAMBDA {
        return start == nullptr ? nullptr
                                : static_cast<char*>(start) + (line * stride + first) * width;
      };
      const auto move = [&](Lines& to, const Lines& from) SPANSTEP_LAMBDA {
        to.data = here(from.data, from.stride, size_of(from.dtype));
      };
      strip.length = least(WideStrip::kLength, block.length - first);
      move(strip.gradient, block.gradient);
      move(strip.weights, block.weights);
      move(strip.target, block.target);
      move(strip.work, block.work);
      strip.master = here(block.master, block.state_stride, 4);
      strip.average =
          here(block.average, block.state_stride, block.weights.dtype == DType::f64 ? 8 : 4);
      strip.noise.index = block.noise.index +
                          static_cast<std::uint32_t>(line) * block.noise.stride +
                          static_cast<std::uint32_t>(first) * block.noise.step;

      NarrowStrip narrow = {.count = block.narrow_count,
                            .length = strip.length,
                            .noise_start = strip.noise.index * Line::kGolden + block.noise.key,
                            .noise_step = block.noise.step * Line::kGolden};
      for (int k = 0; k < narrow.count; ++k) {
        narrow.codes[k] =
            reinterpret_cast<std::int8_t*>(here(block.state[k], block.state_stride, 1));
        narrow.scales[k] = static_cast<std::uint16_t*>(block.state[kMaxNarrow + k]) +
                           line * block.scale_stride + first / kNarrowBlock;
      }
      const auto next_of = [&](const Lines& lines) SPANSTEP_LAMBDA {
        const bool ends_line = first + strip.length == block.length;
        const std::int64_t width = size_of(lines.dtype);
        const std::int64_t ahead = ends_line ? lines.stride - first : WideStrip::kLength;
        return Upcoming{static_cast<const char*>(lines.data) + ahead * width, width};
      };
      kNarrowKernels.widen(narrow, wide, next_of(strip.gradient));
      kernel(strip);
      kNarrowKernels.narrow(wide, narrow, next_of(reads_weights ? strip.weights : strip.gradient));
    }
  }
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
