#include "engine/scratch.h"

namespace spanstep::internal {

void ScratchNeeds::add(const Rule& rule, const ConstView& weights, const Shard* shard) {
  ++params_;
  const Extents extent = extent_of(weights);
  if (volume(extent) == 0) return;
  const RuleScratch own = definition_of(rule).scratch(rule, sides_of(weights, shard));
  const std::int64_t guard = Tiling::most_boxes(volume(extent)) * std::int64_t{sizeof(double)};
  carry_bytes_ += std::max(guard, round_up(own.carry, kCacheLine));
  staging_bytes_ = std::max(staging_bytes_, BlockLoader::staging_bytes(weights));
  task_bytes_ = std::max(task_bytes_, own.task);
  shared_bytes_ = std::max(shared_bytes_, own.shareable);
  if (own.is_large) {
    if (own.allowance > 0) large_bytes_ = std::max(large_bytes_, own.shareable);
    allowance_ += own.allowance;
    return;
  }
  either_bytes_ = std::max(either_bytes_, own.shareable);
  either_total_ += static_cast<double>(own.shareable) * static_cast<double>(own.shareable_tasks);
}

std::size_t ScratchNeeds::bytes(int workers) const {
  Arena counter;
  carve(counter, workers);
  return counter.bytes();
}

void ScratchNeeds::check(std::span<std::byte> memory, int workers) const {
  if (memory.data() == nullptr || memory.size() < bytes(workers)) {
    fail("scratch: it has ", memory.data() == nullptr ? 0 : memory.size(), " bytes, but ",
         bytes(workers), " are needed");
  }
}

Scratch ScratchNeeds::carve(std::span<std::byte> memory, int workers) const {
  check(memory, workers);
  Arena arena(memory.data());
  Scratch scratch = carve(arena, workers);
  std::swap(scratch.arena, arena);
  return scratch;
}

Scratch ScratchNeeds::carve(Arena& arena, int workers) const {
  // Workers get room for a large task only if there are enough such tasks for all of them.
  constexpr double kAlwaysWorthIt = 1 << 17;
  const double worth = std::max(either_total_ / workers, kAlwaysWorthIt);
  const auto either =
      static_cast<std::int64_t>(std::min(static_cast<double>(either_bytes_), worth));
  const bool allows_large = large_bytes_ + staging_bytes_ + task_bytes_ <= allowance_ / workers;
  const std::int64_t room = round_up(std::max(either, allows_large ? large_bytes_ : 0), kCacheLine);

  Scratch scratch;
  scratch.starts = arena.take<std::int64_t>(params_ + 1);
  scratch.carries = arena.take<std::byte>(carry_bytes_);
  scratch.changes = arena.take<kernels::ChangeSums>(workers * params_);
  scratch.workers = {nullptr, staging_bytes_, round_up(task_bytes_, kCacheLine),
                     arena.take<std::byte>(std::max(shared_bytes_, workers * room)), room};
  scratch.workers.start =
      arena.take<std::byte>(workers * (staging_bytes_ + scratch.workers.task_bytes));
  return scratch;
}

}  // namespace spanstep::internal
