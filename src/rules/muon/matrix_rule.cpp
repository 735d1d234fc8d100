#include "rules/muon/matrix_rule.h"

#include <numeric>

#include "linalg/matrix_engine.h"
#include "rules/muon/direct.h"
#include "rules/muon/row_norm.h"
#include "rules/muon/runners.h"

namespace spanstep::internal {
namespace {

/// Larger pieces are `RuleScratch::is_large`.
constexpr std::int64_t kMostValuesAlone = 1 << 18;

/// The largest piece, as [1, rows, columns].
Extents piece_of(const Orthogonalization& method, const Sides& sides) {
  if (method.tile_size == 0) return {1, sides.whole[1] / method.head_splits, sides.own[2]};
  return {1, std::min(method.tile_size, sides.own[1]), std::min(method.tile_size, sides.own[2])};
}

/// What X is multiplied by before the first step.
float normalizer(const Orthogonalization& method, double squared_norm) {
  const auto round = [&](double x) {
    return method.iteration.rounds_to_bf16 ? to_float(to_bf16(static_cast<float>(x))) : x;
  };
  // A division by the Schatten 4-norm cancels this one, which then only has to keep G in range.
  const bool is_final = !method.iteration.by_schatten4;
  const double norm =
      round(round(std::sqrt(squared_norm)) + (is_final ? round(method.norm_added) : 0));
  const double divisor = std::max(norm, method.norm_floor);
  return static_cast<float>(1 / std::max(divisor, 0x1p-126));
}

template <class Runner>
void iterate_piece(const Orthogonalization& method, const BoundParam& param, std::int64_t index,
                   std::byte* memory, const Runner& runner) {
  const Iteration& iteration = method.iteration;
  const Box piece = param.tasks.boxes.box(index);
  const Extents origin = param.oriented(piece.first);
  const std::int64_t lines = param.oriented(piece.size)[1];
  const std::int64_t length = param.oriented(piece.size)[2];
  const std::int64_t values = lines * length;
  Arena arena(memory);
  const PieceScratch scratch(arena, piece.size);

  // `work` holds the piece as it is walked: by rows or by columns.
  kernels::Matrix work = {scratch.wholes[1], stride_of(lines, length)};
  const Tiling strips = Tiling::of_volume(param.oriented(piece.size));
  const auto for_each_strip = [&](Touch touch, auto body) {
    runner.stream(strips.count(), values, [&](std::int64_t task, BlockLoader& loader) {
      Box box = strips.box(task);
      float* start = work.data + box.first[1] * work.stride + box.first[2];
      for (int axis = 0; axis < 3; ++axis) box.first[axis] += origin[axis];
      loader.for_each_block(param, box, touch, [&](kernels::Block& block, std::int64_t) {
        block.work = {start, DType::f32, work.stride};
        body(block, task);
      });
    });
  };
  const kernels::MuonKernels& ends = kernels::muon_kernels(runner.isa());
  for_each_strip(Touch::gradient, [&](const auto& block, std::int64_t task) {
    scratch.partials[task] = ends.load_momentum(block);
  });
  const double squares = std::accumulate(scratch.partials, scratch.partials + strips.count(), 0.0);

  // A square piece is turned so that Y is the same for every layout: X itself, or, to follow
  // PyTorch's roundings, its transpose.
  const bool rounds = iteration.rounds_to_bf16;
  const bool turned = lines == length ? param.by_columns != rounds : lines < length;
  const std::int64_t side = std::min(lines, length);
  const std::int64_t height = std::max(lines, length);
  const MatrixEngine<Runner> engine = {runner};
  const float factor = normalizer(method, squares);
  engine.scale({{scratch.wholes[0], stride_of(height, side)}, work, factor, turned, rounds}, height,
               side);
  const kernels::Matrix y =
      NewtonSchulz(engine, scratch, height, side).run(iteration, method.norm_added * factor);
  kernels::Scaling back = {
      .out = {scratch.wholes[y.data == scratch.wholes[0] ? 1 : 0], work.stride},
      .in = y,
      .transposed = turned};
  if (method.row_norm_beta) {
    const std::int64_t rows = piece.size[1];
    engine.square_sums(y, turned != param.by_columns, rows, piece.size[2], scratch.row_factors);
    even_rows(param, piece, *method.row_norm_beta, scratch.row_factors);
    (param.by_columns ? back.column_factors : back.row_factors) = scratch.row_factors;
  }
  work = turned || method.row_norm_beta ? back.out : y;
  if (work.data != y.data) engine.scale(back, lines, length);

  const auto scale = static_cast<float>(
      method.scale(static_cast<double>(piece.size[1]), static_cast<double>(piece.size[2])));
  for_each_strip(Touch::weights,
                 [&](const auto& block, std::int64_t) { ends.apply_work(block, scale); });
}

template <class Runner>
void update_piece(const Orthogonalization& method, const BoundParam& param, std::int64_t index,
                  std::byte* memory, const Runner& runner) {
  method.poles > 0 ? solve_piece(method, param, index, memory, runner)
                   : iterate_piece(method, param, index, memory, runner);
}

std::int64_t piece_cost(const Orthogonalization& method, const Extents& piece) {
  return method.poles > 0 ? direct_cost(method, piece) : iteration_cost(method.iteration, piece);
}

}  // namespace

std::int64_t MatrixRule::unit_rows(const Rule& options, const Extents& whole) const {
  return piece_of(method(options), {whole, whole})[1];
}

double MatrixRule::cost(const Rule& options, const Extents& whole) const {
  const Orthogonalization own = method(options);
  const Extents piece = piece_of(own, {whole, whole});
  return static_cast<double>(piece_cost(own, piece)) / static_cast<double>(volume(piece));
}

RuleScratch MatrixRule::scratch(const Rule& options, const Sides& sides) const {
  const Orthogonalization own = method(options);
  const Extents piece = piece_of(own, sides);
  RuleScratch needs;
  if (own.poles > 0) {
    needs = direct_scratch(own, piece);
    // On all threads at once, a piece keeps most of them waiting for its Cholesky factorization.
    // So each worker may have room for a piece of its own, at up to the size of the momentum.
    needs.allowance = volume(sides.own) * std::int64_t{sizeof(float)};
  } else {
    Arena counter;
    const PieceScratch counted(counter, piece);
    needs.shareable = counter.bytes();
  }
  needs.shareable_tasks = Tiling(sides.own, piece).count();
  needs.is_large = volume(piece) > kMostValuesAlone;
  return needs;
}

// The pieces are in [matrices, rows, columns], whatever the order of the walk.
Tasks MatrixRule::divide(const BoundParam& param) const {
  const Orthogonalization own = method(*param.rule);
  const Tiling pieces(param.sides.own, piece_of(own, param.sides));
  return {pieces, piece_cost(own, pieces.tile())};
}

void MatrixRule::run(int /*stage*/, const BoundParam& param, std::int64_t task,
                     BlockLoader& loader) const {
  Lookahead next(param, task + 1);
  update_piece(method(*param.rule), param, task, loader.room(), OnOneWorker{loader, next});
}

void MatrixRule::run_shared(const BoundParam& param, std::int64_t task,
                            const StepContext& context) const {
  update_piece(method(*param.rule), param, task, context.scratch.workers.rooms,
               OnAllThreads{context});
}

}  // namespace spanstep::internal
