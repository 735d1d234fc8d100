// One line of a block, as the cursors hold it.
#pragma once

#include "simd/block.h"
#include "simd/convert.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// What loops are compiled for.
enum class Types {
  plain,     ///< Float32 throughout.
  lean,      ///< Float32 weights, with bf16 gradients and state.
  mastered,  ///< Float32 state and master copy, with bf16 weights and gradients.
  mixed,     ///< Any.
  doubles,   ///< Float64 throughout, by the rules that can.
};

SPANSTEP_INLINE Types types_of(const Block& block) {
  SPANSTEP_ASSERT(block.scalars != nullptr && block.lines > 0 && block.length > 0);
  SPANSTEP_ASSERT(block.master == nullptr || size_of(block.weights.dtype) == 2);
  SPANSTEP_ASSERT(block.moment_type != DType::f64 ||
                  (block.weights.dtype == DType::f64 && block.gradient.dtype == DType::f64));
  if (block.moment_type == DType::f64) return Types::doubles;
  if (block.master != nullptr && block.weights.dtype == DType::bf16 &&
      block.gradient.dtype == DType::bf16 && block.moment_type == DType::f32 &&
      block.changes == nullptr && !block.writes_change) {
    return Types::mastered;
  }
  if (block.weights.dtype != DType::f32 || block.target.dtype != DType::f32 ||
      block.gradient.dtype != block.moment_type || block.changes != nullptr) {
    return Types::mixed;
  }
  return block.moment_type == DType::f32 ? Types::plain : Types::lean;
}

/// One operand's place in a line.
struct Run {
  SPANSTEP_INLINE Run(const Lines& lines, std::int64_t line)
      : width(size_of(lines.dtype)),
        pitch(lines.stride * width),
        start(static_cast<char*>(lines.data) + line * pitch),
        dtype(lines.dtype) {}

  std::int64_t width;  ///< Bytes of an element.
  std::int64_t pitch;  ///< Bytes from line to line.
  char* start;
  DType dtype;
};

/// One line of a block. A local object, so that stores cannot alias it and it stays in registers.
struct Line {
  SPANSTEP_INLINE Line(const Block& block, std::int64_t line)
      : gradient(block.gradient, line),
        weights(block.weights, line),
        target(block.target, line),
        work(block.work, line),
        state{block.state[0], block.state[1], block.state[2],
              block.state[3], block.state[4], block.state[5]},
        master(block.master),
        average(block.average),
        state_stride(block.state_stride),
        state_start(line * state_stride),
        moment_type(block.moment_type),
        rounds_change(block.writes_change && size_of(block.weights.dtype) == 2),
        changes(block.changes),
        grad_scale(block.scalars->grad_scale),
        descent(block.scalars->descent),
        average_rate(block.scalars->average_rate),
        weight_share(block.writes_change ? 0.0 : 1.0),
        noise_step(block.noise.step * kGolden),
        noise_stride(block.noise.stride * kGolden),
        noise_start(block.noise.index * kGolden + static_cast<std::uint32_t>(line) * noise_stride +
                    block.noise.key) {}

  SPANSTEP_INLINE void advance(std::int64_t lines) {
    gradient.start += lines * gradient.pitch;
    weights.start += lines * weights.pitch;
    target.start += lines * target.pitch;
    work.start += lines * work.pitch;
    state_start += lines * state_stride;
    noise_start += static_cast<std::uint32_t>(lines) * noise_stride;
  }

  static constexpr std::uint32_t kGolden = 0x9E3779B9;

  Run gradient;
  Run weights;
  Run target;
  Run work;
  void* state[kMaxState];
  void* master;
  void* average;
  std::int64_t state_stride;
  std::int64_t state_start;  ///< Elements from each state tensor's pointer to this line.
  DType moment_type;
  bool rounds_change;  ///< The change is written, and is for half-precision weights.
  ChangeSums* changes;
  Scalar grad_scale;
  Descent descent;
  Scalar average_rate;
  Scalar weight_share;  ///< 0 if the change is what is written.
  std::uint32_t noise_step;
  std::uint32_t noise_stride;
  std::uint32_t noise_start;
};

SPANSTEP_INLINE void add_squares(const Wide& change, const Wide& weights, ChangeSums& sums) {
  const auto total = [](const Wide& x) SPANSTEP_LAMBDA {
    Wide squares;
    squares.add_square(x);
    return squares.total();
  };
  sums.change += total(change);
  sums.weights += total(weights);
}

/// The CPU's own prefetcher starts anew on every page of every stream.
constexpr std::int64_t kBytesAhead = 256;

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
