// The Newton-Schulz iteration as a series of products.
//
// It works on the tall form Y of a piece, where a step is Y <- Y Z with Z = aI + bG + cG^2 and
// G = Y^T Y. For a long matrix, several steps in a row stay on the small side (Dao et al.'s Gram
// iteration): G <- Z G Z and Q <- Q Z, and at the end Y <- Y Q.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "exec/grid.h"
#include "linalg/padding.h"
#include "spanstep/rules.h"

namespace spanstep::internal {

struct Iteration {
  [[nodiscard]] const NsStep& at(std::int64_t step) const {
    return polynomials[std::min<std::size_t>(step, polynomials.size() - 1)];
  }

  std::int64_t steps = 0;
  std::span<const NsStep> polynomials = {};  ///< The last one repeats.
  bool rounds_to_bf16 = false;               ///< Wherever PyTorch's original does.
  bool by_schatten4 = false;   ///< That norm divides Y first, in place of Frobenius's.
  bool may_stay_small = true;  ///< Allows the Gram iteration.
};

/// In the units of `Threads::run`, for one piece of [1, rows, columns].
inline std::int64_t iteration_cost(const Iteration& iteration, const Extents& piece) {
  const auto area = static_cast<double>(padded(piece[1]) * padded(piece[2]));
  const auto side = static_cast<double>(padded(std::min(piece[1], piece[2])));
  const double cost = area * (2 + static_cast<double>(iteration.steps) * side / 32);
  return static_cast<std::int64_t>(std::min(cost, 0x1p40));
}

/// The scratch of one piece.
struct PieceScratch {
  PieceScratch(Arena& arena, const Extents& piece) {
    const auto [small, large] = std::minmax(piece[1], piece[2]);
    // No piece needs more than a larger one, as a tile at the edge gets the room of a whole tile.
    const std::int64_t area =
        is_thin(small, large)
            ? std::max(small * padded_stride(large) + kernels::kPatch,
                       kernels::kPatch * padded_stride(kLongestPadded))
            : std::max(padded(large) * padded_stride(small), padded(small) * padded_stride(large));
    for (float*& array : wholes) array = arena.take<float>(area);
    for (float*& array : squares) array = arena.take<float>(padded(small) * padded_stride(small));
    row_factors = arena.take<float>(padded(piece[1]));
    partials = arena.take<double>(Tiling::most_boxes(small * large));
  }

  std::array<float*, 2> wholes = {};  ///< Each holds the piece, either way round.
  std::array<float*, 4> squares = {};
  float* row_factors = nullptr;
  double* partials = nullptr;
};

/// `Engine` has the calls of `MatrixEngine`.
template <class Engine>
class NewtonSchulz {
 public:
  /// Y is `height` by `side`, in `scratch.wholes[0]`.
  NewtonSchulz(const Engine& engine, const PieceScratch& scratch, std::int64_t height,
               std::int64_t side)
      : engine_(engine),
        height_(height),
        side_(side),
        y_{scratch.wholes[0], stride_of(height, side)},
        next_y_{scratch.wholes[1], y_.stride},
        g_{scratch.squares[0], padded_stride(side)},
        z_{scratch.squares[1], g_.stride},
        q_{scratch.squares[2], g_.stride},
        spare_{scratch.squares[3], g_.stride},
        sums_(scratch.row_factors) {}

  /// Returns the result, which is in one of the two wholes. `norm_added` joins the Schatten 4-norm.
  kernels::Matrix run(const Iteration& iteration, double norm_added) {
    norm_added_ = norm_added;
    const bool rounds = iteration.rounds_to_bf16;
    bool normalizes = iteration.by_schatten4;
    if (normalizes && (rounds || iteration.steps == 0)) {
      const auto factor = static_cast<float>(measure_gram());
      engine_.scale({.out = y_, .in = y_, .factor = factor, .round_bf16 = rounds}, height_, side_);
    }
    for (std::int64_t step = 0; step < iteration.steps;) {
      if (rounds) {
        step_in_bf16(iteration.at(step++));
        continue;
      }
      const std::int64_t end = std::min(iteration.steps, step + small_steps(iteration, step));
      begin(iteration.at(step), std::exchange(normalizes, false), end - step > 1);
      ++step;
      for (bool first = true; step < end; first = false) extend(iteration.at(step++), first);
      engine_.multiply({.out = next_y_, .a = y_, .b = q_, .depth = side_}, height_, side_);
      std::swap(y_, next_y_);
    }
    return y_;
  }

 private:
  /// How many steps from `step` on stay on the small side. G gathers rounding errors, and starting
  /// again from Y removes them.
  [[nodiscard]] std::int64_t small_steps(const Iteration& iteration, std::int64_t step) const {
    if (!iteration.may_stay_small || 2 * height_ <= 3 * side_) return 1;
    // Float32's errors matter most in the first steps, where they can make G indefinite.
    return step == 0 ? 2 : 3;
  }

  [[nodiscard]] kernels::Product gram(const kernels::Matrix& out) const {
    // The next Y is free until G is known, and has room for the totals of any long matrix.
    const bool is_long = height_ > std::max(kernels::kStretch, 2 * padded(side_));
    return {.out = out,
            .a = y_,
            .b = y_,
            .depth = height_,
            .a_transposed = true,
            .symmetric = true,
            .totals = is_long ? reinterpret_cast<double*>(next_y_.data) : nullptr};
  }

  /// All the squares are polynomials in one G, so they commute and their products are symmetric.
  [[nodiscard]] kernels::Product square(const kernels::Matrix& out, const kernels::Matrix& a,
                                        const kernels::Matrix& b) const {
    return {.out = out, .a = a, .b = b, .depth = side_, .symmetric = true};
  }

  void multiply(const kernels::Product& product) { engine_.multiply(product, side_, side_); }

  /// out = aI + bG + cG^2
  void evaluate(const NsStep& p, const kernels::Matrix& out) {
    if (p[2] == 0) {
      return engine_.scale({.out = out,
                            .in = g_,
                            .factor = static_cast<float>(p[1]),
                            .diagonal = static_cast<float>(p[0])},
                           side_, side_);
    }
    kernels::Product product = square(out, g_, g_);
    product.diagonal = static_cast<float>(p[0]);
    product.addend = g_;
    product.beta = static_cast<float>(p[1]);
    product.alpha = static_cast<float>(p[2]);
    multiply(product);
  }

  /// Computes G, and returns the factor that takes Y to a Schatten 4-norm of 1.
  double measure_gram() {
    multiply(gram(g_));
    engine_.square_sums(g_, false, side_, side_, sums_);
    const double fourth_power = std::accumulate(sums_, sums_ + side_, 0.0);
    return fourth_power > 0 ? 1 / (std::sqrt(std::sqrt(fourth_power)) + norm_added_) : 1;
  }

  /// Q = Z, from Y. A cubic leaves a G only if it `keeps_gram`.
  void begin(const NsStep& p, bool normalizes, bool keeps_gram) {
    if (normalizes) {
      // Y and G stay as they are, and the polynomial takes their factors.
      const double f = measure_gram();
      return evaluate({p[0] * f, p[1] * f * f * f, p[2] * f * f * f * f * f}, q_);
    }
    if (p[2] != 0 || keeps_gram) {
      multiply(gram(g_));
      evaluate(p, q_);
      return;
    }
    kernels::Product product = gram(q_);
    product.diagonal = static_cast<float>(p[0]);
    product.alpha = static_cast<float>(p[1]);
    multiply(product);
  }

  /// One more step without Y. After `begin`, the last Z is Q itself.
  void extend(const NsStep& p, bool after_begin) {
    const kernels::Matrix& last = after_begin ? q_ : z_;
    multiply(square(spare_, last, g_));
    multiply(square(g_, spare_, last));
    evaluate(p, z_);
    multiply(square(spare_, q_, z_));
    std::swap(q_, spare_);
  }

  /// With the roundings of PyTorch's bf16 operations, under which the polynomial is not symmetric.
  void step_in_bf16(const NsStep& p) {
    kernels::Product product = gram(g_);
    product.round_bf16 = true;
    multiply(product);
    engine_.scale({.out = spare_, .in = g_, .factor = static_cast<float>(p[2]), .round_bf16 = true},
                  side_, side_);
    const auto sum = [&](const kernels::Matrix& out, const kernels::Matrix& a,
                         const kernels::Matrix& b, double factor) {
      return kernels::Product{.out = out,
                              .a = a,
                              .b = b,
                              .depth = side_,
                              .addend = a,
                              .beta = static_cast<float>(factor),
                              .round_bf16 = true};
    };
    multiply(sum(z_, g_, spare_, p[1]));
    engine_.multiply(sum(next_y_, y_, z_, p[0]), height_, side_);
    std::swap(y_, next_y_);
  }

  const Engine& engine_;
  std::int64_t height_;
  std::int64_t side_;
  kernels::Matrix y_;
  kernels::Matrix next_y_;
  kernels::Matrix g_;
  kernels::Matrix z_;
  kernels::Matrix q_;
  kernels::Matrix spare_;
  float* sums_;
  double norm_added_ = 0;
};

}  // namespace spanstep::internal
