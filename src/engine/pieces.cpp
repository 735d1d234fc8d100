#include "engine/pieces.h"

#include <numeric>

namespace spanstep::internal {
namespace {

using kernels::Region;

/// The side of a region whose operands stay in L2 while it is computed.
constexpr std::int64_t kLargestRegion = 128;

/// Fetches the operands of a small piece into the cache, a few lines at a time. Its short lines are
/// more streams than the CPU follows by itself.
class Lookahead {
 public:
  Lookahead(const Job& job, std::int64_t piece) {
    if (piece >= job.tiling.count() || volume(job.tiling.tile()) > kBoxValues / 4) return;
    const Box box = job.tiling.box(piece);
    const Extents size = job.oriented(box.size);
    lines_ = size[1];
    batch_ = divide_up(lines_, kPhases);
    Stream* stream = streams_.data();
    for (const Grid* grid : {&job.gradient, &job.first, &job.weights}) {
      const std::int64_t bytes = size_of(grid->dtype);
      *stream++ = {grid->address(job.oriented(box.first)), grid->strides[1] * bytes,
                   grid->strides[2] == 1 ? size[2] * bytes : 0};
    }
  }

  void fetch_some() {
    for (std::int64_t line = 0; line < batch_ && lines_ > 0; ++line, --lines_) {
      for (auto& [start, pitch, bytes] : streams_) {
        // A first, partial cache line ends the piece before, and has come with it.
        for (std::int64_t i = 0; i < bytes; i += kCacheLine)
          __builtin_prefetch(start + i + kCacheLine - 1, 0, 2);
        start += pitch;
      }
    }
  }

 private:
  static constexpr std::int64_t kPhases = 11;  // About as many as the usual five steps have.

  struct Stream {
    const std::byte* start;
    std::int64_t pitch;
    std::int64_t bytes;
  };

  std::array<Stream, 3> streams_ = {};
  std::int64_t lines_ = 0;
  std::int64_t batch_ = 0;
};

/// Runs the phases of a piece as plain loops, and fetches the next piece between them.
struct Alone {
  Worker& worker;
  Lookahead& next;

  [[nodiscard]] static std::int64_t workers() { return 1; }
  [[nodiscard]] const Kernels& kernels() const { return worker.kernels(); }

  template <class Body>
  void run(std::int64_t count, std::int64_t /*cost*/, Body body) const {
    next.fetch_some();
    for (std::int64_t task = 0; task < count; ++task) body(task, worker);
  }
};

struct Together {
  const Threads& team;
  const StepSettings& settings;
  const WorkerScratch& scratch;

  [[nodiscard]] std::int64_t workers() const { return team.workers(); }
  [[nodiscard]] const Kernels& kernels() const { return settings.kernels; }

  template <class Body>
  void run(std::int64_t count, std::int64_t cost, Body body) const {
    team.run(count, cost, [&](std::int64_t task, int index) {
      Worker worker(settings, index, scratch.staging(index));
      body(task, worker);
    });
  }
};

/// Cuts results into regions, one task each.
template <class Runner>
struct MatrixEngine {
  const Runner& runner;

  void multiply(const kernels::Product& product, std::int64_t rows, std::int64_t columns) const {
    for_each_region(rows, columns, divide_up(product.depth, 64), [&](const Region& region) {
      runner.kernels().matrices.multiply(product, region);
    });
  }

  void scale(const kernels::Scaling& scaling, std::int64_t rows, std::int64_t columns) const {
    for_each_region(rows, columns, 1, [&](const Region& region) {
      runner.kernels().matrices.scale(scaling, region);
    });
  }

  template <class Body>
  void for_each_region(std::int64_t rows, std::int64_t columns, std::int64_t cost_per_value,
                       Body body) const {
    rows = padded(rows);
    columns = padded(columns);
    if (runner.workers() == 1 && std::max(rows, columns) <= kLargestRegion) {
      return runner.run(1, 0, [&](std::int64_t, Worker&) { body(Region{0, rows, 0, columns}); });
    }
    const auto count = [&](std::int64_t side) {
      return divide_up(rows, side) * divide_up(columns, side);
    };
    std::int64_t side = kLargestRegion;
    while (side > kernels::kPatch && count(side) < 16 * (runner.workers() - 1)) side /= 2;
    const std::int64_t across = divide_up(columns, side);
    runner.run(count(side), rows * columns * cost_per_value, [&](std::int64_t task, Worker&) {
      const std::int64_t row = task / across * side;
      const std::int64_t column = task % across * side;
      body(Region{row, std::min(rows, row + side), column, std::min(columns, column + side)});
    });
  }
};

/// What X is multiplied by before the first step.
float normalizer(const Iteration& iteration, double squared_norm) {
  const auto round = [&](double x) {
    return iteration.round_bf16 ? to_float(to_bf16(static_cast<float>(x))) : x;
  };
  const double norm = round(round(std::sqrt(squared_norm)) + round(iteration.norm_added));
  const double divisor = std::max(norm, iteration.norm_floor);
  return static_cast<float>(1 / std::max(divisor, 0x1p-126));
}

/// NorMuon: turns each row's sum of squares into the factor that evens it out against its running
/// mean, with the norm of the whole kept.
void even_rows(std::span<float> rows, float* means, double beta, std::int64_t columns) {
  double before = 0;
  double after = 0;
  for (float& row : rows) {
    const double squares = row;
    *means =
        static_cast<float>(beta * *means + (1 - beta) * squares / static_cast<double>(columns));
    row = 1 / (std::sqrt(*means++) + 1e-8F);
    before += squares;
    after += squares * row * row;
  }
  const auto restore = static_cast<float>(after > 0 ? std::sqrt(before / after) : 0);
  for (float& row : rows) row *= restore;
}

template <class Runner>
void update_piece(const Job& job, std::int64_t index, std::byte* memory, const Runner& runner) {
  const Iteration& iteration = job.plan->method.iteration;
  const Box piece = job.tiling.box(index);
  const Extents origin = job.oriented(piece.first);
  const std::int64_t lines = job.oriented(piece.size)[1];
  const std::int64_t length = job.oriented(piece.size)[2];
  const std::int64_t values = lines * length;
  Arena arena(memory);
  const PieceScratch scratch(arena, piece.size);

  // `work` holds the piece as it is walked: by rows or by columns.
  kernels::Matrix work = {scratch.wholes[1], padded_stride(length)};
  const Tiling strips = Tiling::of_volume(job.oriented(piece.size));
  const auto for_each_strip = [&](Touch touch, auto body) {
    runner.run(strips.count(), values, [&](std::int64_t task, Worker& worker) {
      Box box = strips.box(task);
      float* start = work.data + box.first[1] * work.stride + box.first[2];
      for (int axis = 0; axis < 3; ++axis) box.first[axis] += origin[axis];
      worker.for_each_block(job, box, touch, [&](kernels::Block& block, std::int64_t) {
        block.work = {start, DType::f32, work.stride};
        body(block, worker.coefficients(job), task);
      });
    });
  };
  const kernels::RuleKernels& rules = runner.kernels().rules;
  for_each_strip(Touch::gradient, [&](const auto& block, const auto& c, std::int64_t task) {
    scratch.partials[task] = rules.load_momentum(block, c);
  });
  const double squares = std::accumulate(scratch.partials, scratch.partials + strips.count(), 0.0);

  // A square piece is turned so that Y is the same for every layout: X itself, or, to follow
  // PyTorch's roundings, its transpose.
  const bool turned = lines == length ? job.by_columns != iteration.round_bf16 : lines < length;
  const std::int64_t side = std::min(lines, length);
  const std::int64_t height = std::max(lines, length);
  MatrixEngine<Runner> engine = {runner};
  engine.scale({{scratch.wholes[0], padded_stride(side)},
                work,
                normalizer(iteration, squares),
                turned,
                iteration.round_bf16},
               height, side);
  const kernels::Matrix y = NewtonSchulz(engine, scratch, height, side).run(iteration);
  kernels::Scaling back = {
      .out = {scratch.wholes[y.data == scratch.wholes[0] ? 1 : 0], work.stride},
      .in = y,
      .transposed = turned};
  if (job.row_moments != nullptr) {
    const std::int64_t rows = piece.size[1];
    runner.run(divide_up(rows, kernels::kPatch), values, [&](std::int64_t task, Worker&) {
      runner.kernels().matrices.square_sums(y, turned != job.by_columns, task * kernels::kPatch,
                                            piece.size[2], scratch.row_factors);
    });
    even_rows({scratch.row_factors, static_cast<std::size_t>(rows)},
              job.row_moments + piece.first[0] * job.extent[1] + piece.first[1],
              *iteration.row_norm_beta, piece.size[2]);
    (job.by_columns ? back.column_factors : back.row_factors) = scratch.row_factors;
  }
  work = turned || job.row_moments != nullptr ? back.out : y;
  if (work.data != y.data) engine.scale(back, lines, length);

  const auto scale = static_cast<float>(
      iteration.scale(static_cast<double>(piece.size[1]), static_cast<double>(piece.size[2])));
  for_each_strip(Touch::weights, [&](const auto& block, const auto& c, std::int64_t) {
    rules.apply_work(block, c, scale);
  });
}

}  // namespace

void update_piece_alone(const Job& job, std::int64_t piece, std::byte* scratch, Worker& worker) {
  Lookahead next(job, piece + 1);
  update_piece(job, piece, scratch, Alone{worker, next});
}

void update_piece_together(const Job& job, std::int64_t piece, std::byte* scratch,
                           const Threads& team, const StepSettings& settings,
                           const WorkerScratch& workers) {
  update_piece(job, piece, scratch, Together{team, settings, workers});
}

}  // namespace spanstep::internal
