// With Y the tall form of the blended momentum, G = Y^T Y and s = sqrt(|G|) + 1e-7, the direction
// is Y Q, where Q = (d I + the sum over the poles of a (G / s^2 + c I)^-1) / s.
//
// Y is written once and read twice. It is packed while it is still in the cache, and the direction
// goes to the weights tile by tile, without being stored.
#include "rules/muon/direct.h"

#include <bit>

#include "exec/cpu.h"
#include "linalg/integer_kernels.h"
#include "linalg/inverse.h"
#include "linalg/matrix_engine.h"
#include "rules/muon/row_norm.h"
#include "rules/muon/runners.h"

namespace spanstep::internal {
namespace {

/// A singular value x becomes x (d + the sum of a / (x^2 + c)).
struct Rational {
  struct Pole {
    double a = 0;
    double c = 0;
  };

  double d = 0;
  std::array<Pole, 2> poles = {};
};

/// Zolotarev's best approximations of 1: with one pole on [0.01, 1], and with two on [0.002, 1].
constexpr std::array<Rational, 2> kRationals = {
    {{1.23590, {{{0.0928294, 1.30857e-3}}}},
     {0.961940, {{{9.21883e-3, 1.89608e-5}, {0.185278, 9.18606e-3}}}}}};

/// Below this short side, packing costs more than integer products save, on any CPU.
constexpr std::int64_t kLeastIntegerSide = 96;

/// Whether a piece with this short side has its two large products in integers. Only measurements
/// on x86 show where they pay; NEON multiplies no more integers at once than floats.
bool takes_integers(Arithmetic arithmetic, std::int64_t side, Isa isa) {
  if (arithmetic == Arithmetic::i16) return side >= kLeastIntegerSide;
  if (arithmetic != Arithmetic::automatic) return false;
  return (isa == Isa::avx512 && side >= kLeastIntegerSide) || (isa == Isa::avx2 && side >= 256);
}

/// The floats of a worker's tile: a padded box.
std::int64_t tile_size(const Extents& piece) {
  return 2 * std::min(kBoxValues, padded(piece[1]) * padded(piece[2]));
}

struct DirectScratch {
  DirectScratch(Arena& arena, const Orthogonalization& method, const Extents& piece)
      : side(std::min(piece[1], piece[2])), height(std::max(piece[1], piece[2])) {
    const auto whole = [&] {
      const std::int64_t stride = stride_of(height, side);
      return kernels::Matrix{arena.take<float>(padded(height) * stride + kernels::kPatch), stride};
    };
    y = whole();
    if (method.row_norm_beta) {
      direction = whole();
      row_factors = arena.take<float>(padded(piece[1]));
    }
    square = {arena.take<float>(padded(side) * leaf_stride(side)), leaf_stride(side)};
    partials = arena.take<double>(padded(side) / kernels::kPatch);

    // The inversions run between the two uses of the packed Y, and take its room.
    // Scratch has one size under every instruction set, so this is the one that packs most.
    const bool packs = takes_integers(method.arithmetic, side, Isa::avx512);
    const std::int64_t pairs_size = packs ? padded(height) * padded(side) / 2 : 0;
    const bool is_long = height > std::max(kernels::kStretch, 8 * side);
    const std::int64_t totals_size = is_long ? 2 * padded(side) * square.stride : 0;
    inversions = arena.take<float>(
        std::max(pairs_size + totals_size, method.poles * Inversion::scratch_size(side)));
    if (is_long && inversions != nullptr)
      totals = reinterpret_cast<double*>(inversions + pairs_size);
    if (!packs) return;
    const auto runs = [](std::int64_t depth) { return divide_up(depth, kernels::kRun); };
    auto* pairs = reinterpret_cast<std::int32_t*>(inversions);
    auto* units =
        arena.take<float>(std::max(padded(side) * runs(height), padded(height) * runs(side)));
    y_columns = {pairs, units, padded(side), height};
    y_rows = {pairs, units, padded(height), side};
    q_columns = {arena.take<std::int32_t>(padded(side) * padded(side) / 2),
                 arena.take<float>(padded(side) * runs(side)), padded(side), side};
    q_diagonal = arena.take<float>(padded(side));
  }

  std::int64_t side;
  std::int64_t height;
  kernels::Matrix y;
  kernels::Matrix square;  ///< G, and then Q.
  double* partials = nullptr;
  float* inversions = nullptr;
  double* totals = nullptr;  ///< For the Gram matrix of a long piece.

  // For NorMuon.
  kernels::Matrix direction;
  float* row_factors = nullptr;

  // For integers. Q's diagonal would take most of their range, so it stays out of them.
  kernels::Packed y_columns;
  kernels::Packed y_rows;
  kernels::Packed q_columns;
  float* q_diagonal = nullptr;
};

template <class Runner>
class DirectStep : DirectScratch {
 public:
  DirectStep(Arena& arena, const Orthogonalization& method, const BoundParam& param,
             const Box& piece, const Runner& runner)
      : DirectScratch(arena, method, piece.size),
        method_(method),
        param_(param),
        piece_(piece),
        runner_(runner),
        engine_{runner},
        floats_(kernels::matrix_kernels(runner.isa())),
        integers_(kernels::integer_kernels(runner.isa())),
        multiply_integers_(!takes_integers(method.arithmetic, side, runner.isa()) ? nullptr
                           : has_dot_product(Isa::avx512) ? integers_.multiply_vnni
                                                          : integers_.multiply),
        is_wide_(piece.size[1] < piece.size[2]),
        is_turned_(is_wide_ != param.by_columns) {}

  void run() {
    load();
    invert(measure());
    if (multiply_integers_ != nullptr) pack_square();
    if (method_.row_norm_beta) return apply_evened();
    for_each_tile_of_direction([&](const Box& tile, BlockLoader& loader) { apply(tile, loader); });
  }

 private:
  /// From a box of Y to the box of the parameter, in the order of its walk.
  [[nodiscard]] Box walked(const Box& box) const {
    Box result = is_turned_ ? Box{swap_lines(box.first), swap_lines(box.size)} : box;
    const Extents origin = param_.oriented(piece_.first);
    for (int axis = 0; axis < 3; ++axis) result.first[axis] += origin[axis];
    return result;
  }

  [[nodiscard]] static kernels::Matrix corner(const kernels::Matrix& matrix, const Box& box) {
    return submatrix(matrix, box.first[1], box.first[2]);
  }

  /// The worker has two tiles. This is one of them, for a matrix with so many columns.
  [[nodiscard]] kernels::Matrix tile_of(const BlockLoader& loader, int number,
                                        std::int64_t columns) const {
    return {reinterpret_cast<float*>(loader.task_scratch()) + number * tile_size(piece_.size),
            padded_stride(columns)};
  }

  void copy(const kernels::Matrix& from, const kernels::Matrix& to, std::int64_t rows,
            std::int64_t columns, bool transposes) const {
    kernels::memory_kernels(runner_.isa())
        .copy({from.data, DType::f32, from.stride},
              {to.data, DType::f32, transposes ? 1 : to.stride, transposes ? to.stride : 1}, rows,
              columns);
  }

  /// Calls `body(box)` for the boxes that tile `outer`.
  template <class Body>
  static void for_each_box(const Box& outer, const Extents& size, Body body) {
    const Tiling boxes(outer.size, size);
    for (std::int64_t i = 0; i < boxes.count(); ++i) {
      Box box = boxes.box(i);
      for (int axis = 0; axis < 3; ++axis) box.first[axis] += outer.first[axis];
      body(box);
    }
  }

  /// Halves `length`, down to `least`, until there are enough tasks for the workers.
  template <class Count>
  [[nodiscard]] std::int64_t shorten(std::int64_t length, std::int64_t least, Count count) const {
    while (length > least && count(length) < 6 * (runner_.workers() - 1)) length /= 2;
    return length;
  }

  /// Updates the momentum, and writes its blend to Y.
  void load() {
    const std::int64_t runs = divide_up(height, kernels::kRun);
    const std::int64_t width = shorten(is_turned_ ? 128 : 1024, 64, [&](std::int64_t columns) {
      return runs * divide_up(side, columns);
    });
    const Tiling parts({1, height, side},
                       {1, kernels::kRun * std::max<std::int64_t>(1, 128 / padded(side)), width});
    runner_.stream(parts.count(), height * side, [&](std::int64_t task, BlockLoader& loader) {
      const Box part = parts.box(task);
      // Boxes start on a block of 8-bit state.
      const std::int64_t rows =
          kBoxValues / padded(part.size[2]) / kernels::kNarrowBlock * kernels::kNarrowBlock;
      for_each_box(part, {1, rows, width}, [&](const Box& box) {
        const kernels::Matrix work = is_turned_ ? tile_of(loader, 0, box.size[1]) : corner(y, box);
        loader.for_each_block(param_, walked(box), Touch::gradient, [&](auto& block, std::int64_t) {
          block.work = {work.data, DType::f32, work.stride};
          kernels::muon_kernels(runner_.isa()).load_momentum(block);
        });
        if (is_turned_) copy(work, corner(y, box), box.size[2], box.size[1], true);
      });
      pack_columns(y, y_columns, part);
    });
  }

  void pack_columns(const kernels::Matrix& matrix, const kernels::Packed& out,
                    const Box& box) const {
    if (multiply_integers_ == nullptr) return;
    integers_.pack(matrix, false, out,
                   {box.first[1], box.first[1] + box.size[1], box.first[2],
                    padded(box.first[2] + box.size[2])});
  }

  /// Computes G, and returns s.
  double measure() {
    // A Y that is too large for float32 products is so rare that it is noticed only in G, and made
    // smaller by a power of two. A few rounds bring any finite one into range.
    constexpr double kLargestNorm = 0x1p30;
    constexpr float kShrink = 0x1p-30F;
    double added = method_.norm_added;
    for (int round = 0;; ++round) {
      const double norm = std::sqrt(std::sqrt(gram()));
      if (norm <= kLargestNorm || round == 5) return norm + added;
      engine_.scale({.out = y, .in = y, .factor = kShrink}, height, side);
      pack_columns(y, y_columns, {{}, {1, height, side}});
      added *= kShrink;
    }
  }

  void multiply(const kernels::Product& product, const kernels::Packed& a, const kernels::Packed& b,
                const kernels::Region& region) const {
    multiply_integers_ == nullptr ? floats_.multiply(product, region)
                                  : multiply_integers_(product, a, b, region);
  }

  /// Computes G, and returns the sum of its squares.
  double gram() {
    const kernels::Product product = {.out = square,
                                      .a = y,
                                      .b = y,
                                      .depth = height,
                                      .a_transposed = true,
                                      .symmetric = true,
                                      .totals = totals};
    engine_.for_each_region(side, side, divide_up(height, 128), [&](const kernels::Region& region) {
      multiply(product, y_columns, y_columns, region);
    });
    const std::int64_t bands = divide_up(side, kernels::kPatch);
    runner_.run(bands, side * side, [&](std::int64_t band) {
      const std::int64_t row = band * kernels::kPatch;
      partials[band] = kernels::memory_kernels(runner_.isa())
                           .sum_squares({submatrix(square, row, 0).data, DType::f32, square.stride},
                                        std::min(kernels::kPatch, side - row), side);
    });
    return std::accumulate(partials, partials + bands, 0.0);
  }

  /// Turns G into Q. A pole's term is the inverse of G / (s a) + (s c / a) I.
  void invert(double s) {
    const std::int64_t poles = method_.poles;
    const Rational& function = kRationals[poles - 1];
    std::array<Inversion, 2> terms;
    for (std::int64_t i = 0; i < poles; ++i) {
      const auto [a, c] = function.poles[i];
      terms[i] = {runner_.isa(),
                  {square, static_cast<float>(1 / (s * a)), static_cast<float>(s * c / a)},
                  side,
                  inversions + i * Inversion::scratch_size(side)};
    }
    const Inversion& any = terms[0];
    if (runner_.workers() <= poles) {
      runner_.run(poles, poles * any.phases() * any.phase_cost(),
                  [&](std::int64_t pole) { terms[pole].run_all(); });
    } else {
      for (std::int64_t phase = 0; phase < any.phases(); ++phase) {
        runner_.run(poles * any.tasks(phase), poles * any.phase_cost(),
                    [&](std::int64_t task) { terms[task % poles].run(phase, task / poles); });
      }
    }
    const auto add_terms = [&](const kernels::Region& region) {
      for (std::int64_t i = 0; i < poles; ++i) {
        kernels::Product product = terms[i].inverse(square);
        product.adds = i > 0;
        product.diagonal = i == 0 ? static_cast<float>(function.d / s) : 0;
        floats_.multiply(product, region);
      }
    };
    engine_.for_each_region(side, side, divide_up(side, 128), add_terms, kernels::kLeaf);
  }

  void pack_square() {
    const Tiling parts({1, side, side}, {1, kernels::kRun, 128});
    runner_.run(parts.count(), side * side, [&](std::int64_t task) {
      const Box part = parts.box(task);
      const std::int64_t end = std::min(part.first[1] + part.size[1], part.first[2] + part.size[2]);
      for (std::int64_t i = std::max(part.first[1], part.first[2]); i < end; ++i)
        q_diagonal[i] = std::exchange(*submatrix(square, i, i).data, 0.0F);
      pack_columns(square, q_columns, part);
    });
  }

  /// Calls `body(strip, tile size, loader)` for strips of whole rows of Y, each a task. The tiles
  /// are the longer in the direction of the walk.
  template <class Body>
  void for_each_strip(std::int64_t cost_per_value, Body body) const {
    const std::int64_t width = std::min<std::int64_t>(padded(side), is_turned_ ? 128 : 256);
    const std::int64_t most = std::bit_floor<std::uint64_t>(kBoxValues / width);
    const std::int64_t rows = shorten(
        most, kernels::kPatch, [&](std::int64_t length) { return divide_up(height, length); });
    const Tiling strips({1, height, side}, {1, rows, side});
    runner_.stream(strips.count(), height * side * cost_per_value,
                   [&](std::int64_t task, BlockLoader& loader) {
                     body(strips.box(task), Extents{1, rows, width}, loader);
                   });
  }

  /// Calls `use(tile, loader)` for each box of Y Q, which is then in the worker's first tile.
  template <class Use>
  void for_each_tile_of_direction(Use use) const {
    for_each_strip(
        divide_up(side, 64), [&](const Box& strip, const Extents& size, BlockLoader& loader) {
          if (multiply_integers_ != nullptr) {
            integers_.pack(y, true, y_rows,
                           {0, side, strip.first[1], padded(strip.first[1] + strip.size[1])});
          }
          for_each_box(strip, size, [&](const Box& tile) {
            multiply_tile(tile, tile_of(loader, 0, tile.size[2]));
            use(tile, loader);
          });
        });
  }

  void multiply_tile(const Box& tile, const kernels::Matrix& out) const {
    kernels::Product product = {.out = out,
                                .a = submatrix(y, tile.first[1], 0),
                                .b = submatrix(square, 0, tile.first[2]),
                                .depth = side};
    if (multiply_integers_ != nullptr) {
      product.addend = corner(y, tile);
      product.column_betas = q_diagonal + tile.first[2];
    }
    kernels::Packed a = y_rows;
    kernels::Packed b = q_columns;
    a.first_line = tile.first[1];
    b.first_line = tile.first[2];
    for_each_box({{}, tile.size}, {1, kLargestRegion, kLargestRegion}, [&](const Box& box) {
      multiply(product, a, b,
               {box.first[1], padded(box.first[1] + box.size[1]), box.first[2],
                padded(box.first[2] + box.size[2])});
    });
  }

  /// Moves a box of the weights along the direction in the worker's first tile.
  void apply(const Box& tile, BlockLoader& loader) const {
    kernels::Matrix work = tile_of(loader, 0, tile.size[2]);
    if (is_turned_) {
      const kernels::Matrix turned = tile_of(loader, 1, tile.size[1]);
      copy(work, turned, tile.size[1], tile.size[2], true);
      work = turned;
    }
    const auto scale = static_cast<float>(
        method_.scale(static_cast<double>(piece_.size[1]), static_cast<double>(piece_.size[2])));
    loader.for_each_block(param_, walked(tile), Touch::weights, [&](auto& block, std::int64_t) {
      block.work = {work.data, DType::f32, work.stride};
      kernels::muon_kernels(runner_.isa()).apply_work(block, scale);
    });
  }

  /// NorMuon needs the whole direction before it can apply any of it.
  void apply_evened() const {
    for_each_tile_of_direction([&](const Box& tile, const BlockLoader& loader) {
      copy(tile_of(loader, 0, tile.size[2]), corner(direction, tile), tile.size[1], tile.size[2],
           false);
    });
    engine_.square_sums(direction, is_wide_, piece_.size[1], piece_.size[2], row_factors);
    even_rows(param_, piece_, *method_.row_norm_beta, row_factors);
    for_each_strip(1, [&](const Box& strip, const Extents& size, BlockLoader& loader) {
      for_each_box(strip, size, [&](const Box& tile) {
        floats_.scale({.out = tile_of(loader, 0, tile.size[2]),
                       .in = corner(direction, tile),
                       .row_factors = is_wide_ ? nullptr : row_factors + tile.first[1],
                       .column_factors = is_wide_ ? row_factors + tile.first[2] : nullptr},
                      {0, padded(tile.size[1]), 0, padded(tile.size[2])});
        apply(tile, loader);
      });
    });
  }

  const Orthogonalization& method_;
  const BoundParam& param_;
  const Box piece_;
  const Runner& runner_;
  const MatrixEngine<Runner> engine_;
  const kernels::MatrixKernels& floats_;
  const kernels::IntegerKernels& integers_;
  const decltype(kernels::IntegerKernels::multiply) multiply_integers_;  ///< Null for float32.
  const bool is_wide_;    ///< Y is the transpose of the piece.
  const bool is_turned_;  ///< The walk goes down Y's columns.
};

}  // namespace

std::int64_t direct_cost(const Orthogonalization& method, const Extents& piece) {
  const auto side = static_cast<double>(padded(std::min(piece[1], piece[2])));
  const auto height = static_cast<double>(padded(std::max(piece[1], piece[2])));
  const double operations = side * side * (3 * height + method.poles * side);
  return static_cast<std::int64_t>(std::min(2 * height * side + operations / 128, 0x1p40));
}

RuleScratch direct_scratch(const Orthogonalization& method, const Extents& piece) {
  Arena counter;
  const DirectScratch counted(counter, method, piece);
  return {.task = 2 * tile_size(piece) * std::int64_t{sizeof(float)}, .shareable = counter.bytes()};
}

template <class Runner>
void solve_piece(const Orthogonalization& method, const BoundParam& param, std::int64_t index,
                 std::byte* memory, const Runner& runner) {
  Arena arena(memory);
  DirectStep(arena, method, param, param.tasks.boxes.box(index), runner).run();
}

template void solve_piece(const Orthogonalization&, const BoundParam&, std::int64_t, std::byte*,
                          const OnOneWorker&);
template void solve_piece(const Orthogonalization&, const BoundParam&, std::int64_t, std::byte*,
                          const OnAllThreads&);

}  // namespace spanstep::internal
