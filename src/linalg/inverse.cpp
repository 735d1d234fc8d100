#include "linalg/inverse.h"

namespace spanstep::internal {
namespace {

/// Wide bands read the rows above them less often, and narrow ones make more tasks.
constexpr std::int64_t band_of(std::int64_t side) {
  return side <= 128 ? kernels::kLeaf : side <= 512 ? 64 : 128;
}

}  // namespace

std::int64_t Inversion::scratch_size(std::int64_t side) {
  return (padded(side) + band_of(side)) * leaf_stride(side) +
         kernels::kLeaf * leaf_stride(band_of(side));
}

Inversion::Inversion(Isa isa, const ShiftedMatrix& a, std::int64_t side, float* scratch)
    : kernels_(&kernels::matrix_kernels(isa)),
      a_(a),
      least_pivot_(a.shift),
      side_(side),
      band_(band_of(side)),
      bands_(divide_up(side, band_)),
      factors_{scratch, leaf_stride(side)},
      panel_(submatrix(factors_, padded(side), 0)),
      leaf_panel_{submatrix(panel_, band_, 0).data, leaf_stride(band_)} {}

// Phase i + 1 solves band i, a block for each task. The first of those is the block above the next
// one on the diagonal, and goes on to that, so no phase but the first has to wait for one task.
void Inversion::run(std::int64_t phase, std::int64_t task) const {
  if (phase == 0) return solve_diagonal(0);
  const std::int64_t row = (phase - 1) * band_;
  const std::int64_t column = (phase + task) % bands_ * band_;
  solve_beside(row, column);
  if (column == row + band_) solve_diagonal(column);
}

void Inversion::run_all() const {
  for (std::int64_t phase = 0; phase < phases(); ++phase) {
    for (std::int64_t task = 0; task < tasks(phase); ++task) run(phase, task);
  }
}

kernels::Product Inversion::inverse(const kernels::Matrix& out) const {
  return {.out = out,
          .a = factors_,
          .b = factors_,
          .depth = side_,
          .a_transposed = true,
          .symmetric = true,
          .lower = kernels::Lower::a};
}

/// Writes a block of A - S to the panel, or of -S if it lies left of the diagonal, and returns it.
kernels::Matrix Inversion::reduce(std::int64_t row, std::int64_t column) const {
  const kernels::Matrix out = submatrix(panel_, 0, column);
  const kernels::Matrix own = submatrix(a_.matrix, row, column);
  const kernels::Region region = {0, padded(size_at(row)), 0, padded(size_at(column))};
  const float shift = row == column ? a_.shift : 0;
  if (row == 0) {
    kernels_->scale({.out = out, .in = own, .factor = a_.factor, .diagonal = shift}, region);
    return out;
  }
  const bool is_left = column < row;
  const std::int64_t top = is_left ? column : 0;  // M is zero above that.
  kernels_->multiply({.out = out,
                      .a = submatrix(factors_, top, row),
                      .b = submatrix(factors_, top, column),
                      .depth = row - top,
                      .a_transposed = true,
                      .symmetric = row == column,
                      .lower = is_left ? kernels::Lower::b : kernels::Lower::neither,
                      .alpha = -1,
                      .addend = is_left ? kernels::Matrix() : own,
                      .beta = a_.factor,
                      .diagonal = shift},
                     region);
  return out;
}

void Inversion::solve_diagonal(std::int64_t row) const {
  const kernels::Matrix reduced = reduce(row, row);
  const kernels::Matrix out = submatrix(factors_, row, row);
  if (size_at(row) <= kernels::kLeaf)
    return kernels_->invert_leaf(reduced, out, size_at(row), least_pivot_);
  Inversion inner = *this;
  inner.a_ = {reduced};
  inner.side_ = size_at(row);
  inner.band_ = kernels::kLeaf;
  inner.bands_ = divide_up(inner.side_, inner.band_);
  inner.factors_ = out;
  inner.panel_ = leaf_panel_;
  inner.run_all();
}

void Inversion::solve_beside(std::int64_t row, std::int64_t column) const {
  kernels_->multiply({.out = submatrix(factors_, row, column),
                      .a = submatrix(factors_, row, row),
                      .b = reduce(row, column),
                      .depth = size_at(row),
                      .lower = kernels::Lower::a},
                     {0, padded(size_at(row)), 0, padded(size_at(column))});
}

}  // namespace spanstep::internal
