#include "engine/scratch.h"

namespace spanstep::internal {

void ScratchNeeds::add(const Method& method, const ConstView& weights, const Shard* shard) {
  ++jobs_;
  const Extents extent = extent_of(weights);
  if (volume(extent) == 0) return;
  staging_floats_ = std::max(staging_floats_, Worker::staging_floats(volume(extent)));
  const std::int64_t row_sums = method.unit == Method::Unit::row ? row_sum_count(extent) : 0;
  partial_bytes_ += static_cast<std::int64_t>(std::max(
      Tiling::most_boxes(volume(extent)) * sizeof(double), row_sums * sizeof(kernels::RowSums)));
  if (method.unit == Method::Unit::row) {
    const std::int64_t values = std::min(extent[1] * extent[2], kCrossValues);
    work_bytes_ = std::max(work_bytes_, round_up(values * size_of(DType::f32), kCacheLine));
  } else if (method.unit == Method::Unit::piece) {
    const Extents piece = piece_of(method.iteration, extent, shard);
    Arena counter;
    const PieceScratch counted(counter, piece);
    shared_piece_bytes_ = std::max(shared_piece_bytes_, counter.bytes());
    if (volume(piece) <= kMostValuesAlone) {
      work_bytes_ = std::max(work_bytes_, counter.bytes());
    }
  }
}

std::size_t ScratchNeeds::bytes(int workers) const {
  Arena counter;
  carve(counter, workers);
  return counter.bytes();
}

Scratch ScratchNeeds::carve(std::span<std::byte> memory, int workers) const {
  if (memory.data() == nullptr || memory.size() < bytes(workers)) {
    fail("scratch: it has ", memory.data() == nullptr ? 0 : memory.size(), " bytes, but ",
         bytes(workers), " are needed");
  }
  Arena arena(memory.data());
  return carve(arena, workers);
}

Scratch ScratchNeeds::carve(Arena& arena, int workers) const {
  Scratch scratch;
  scratch.starts = arena.take<std::int64_t>(jobs_ + 1);
  scratch.partials = arena.take<std::byte>(partial_bytes_);
  scratch.changes = arena.take<kernels::ChangeSums>(workers * jobs_);
  scratch.shared_piece = arena.take<std::byte>(shared_piece_bytes_);
  scratch.workers.staging_bytes = staging_floats_ * size_of(DType::f32);
  scratch.workers.bytes = scratch.workers.staging_bytes + work_bytes_;
  scratch.workers.start = arena.take<std::byte>(workers * scratch.workers.bytes);
  return scratch;
}

}  // namespace spanstep::internal
