#include "shard/transfer.h"

#include <numeric>

namespace spanstep::internal {
namespace {

constexpr std::int64_t kFloat = sizeof(float);
constexpr std::int64_t kTaskBytes = kBoxValues * kFloat;

}  // namespace

ShardTransfer::ShardTransfer(Collective& collective)
    : collective_(collective),
      lengths_(collective.ranks()),
      sizes_(lengths_),
      starts_(lengths_),
      own_sizes_(lengths_) {}

void ShardTransfer::reserve(std::size_t shards, std::int64_t longest_stream,
                            std::int64_t bucket_bytes) {
  const int ranks = collective_.ranks();
  part_bytes_ = std::max(kCacheLine,
                         std::min(bucket_bytes / ranks / kCacheLine * kCacheLine, longest_stream));
  segments_.reserve(shards);
  out_.reserve(ranks * part_bytes_, {"a bucket"});
  in_.reserve(ranks * part_bytes_, {"a bucket"});
}

void ShardTransfer::clear() {
  segments_.clear();
  std::ranges::fill(lengths_, 0);
}

std::int64_t ShardTransfer::add(int rank, const ConstView& view, DType wire) {
  segments_.push_back({rank, lengths_[rank], view, wire});
  lengths_[rank] += stream_bytes(view.size(), wire);
  return segments_.back().start;
}

bool ShardTransfer::plan_round(std::int64_t offset) {
  std::ranges::transform(lengths_, sizes_.begin(), [&](std::int64_t length) {
    return std::clamp<std::int64_t>(length - offset, 0, part_bytes_);
  });
  std::exclusive_scan(sizes_.begin(), sizes_.end(), starts_.begin(), std::int64_t{0});
  return starts_.back() + sizes_.back() > 0;
}

void ShardTransfer::move(const StepContext& context, int rank, std::int64_t begin, std::int64_t end,
                         std::byte* dense, Direction direction) const {
  auto segment =
      std::ranges::upper_bound(segments_, std::pair(rank, begin), {},
                               [](const Segment& s) { return std::pair(s.rank, s.start); });
  for (--segment; segment != segments_.end() && segment->rank == rank && segment->start < end;
       ++segment) {
    const std::int64_t width = size_of(segment->wire);
    const std::int64_t first = std::max<std::int64_t>(0, begin - segment->start) / width;
    const std::int64_t last = std::min(segment->view.size(), (end - segment->start) / width);
    if (first >= last) continue;
    std::byte* place = dense + (segment->start + first * width - begin);
    if (segment->view.data == nullptr) {
      std::memset(place, 0, (last - first) * width);
    } else {
      copy_dense(kernels::memory_kernels(context.settings.isa), segment->view, first, last, place,
                 segment->wire, direction);
    }
  }
}

template <class Wanted>
void ShardTransfer::move_parts(const StepContext& context, std::int64_t offset, Direction direction,
                               Wanted wanted) {
  const std::int64_t per_rank = divide_up(part_bytes_, kTaskBytes);
  const std::int64_t cost = (starts_.back() + sizes_.back()) / kFloat;
  context.threads.run(per_rank * collective_.ranks(), cost, [&](std::int64_t task, int) {
    const auto rank = static_cast<int>(task / per_rank);
    const std::int64_t begin = task % per_rank * kTaskBytes;
    const std::int64_t end = std::min(sizes_[rank], begin + kTaskBytes);
    if (begin >= end || !wanted(rank)) return;
    move(context, rank, offset + begin, offset + end, &out_.span()[starts_[rank] + begin],
         direction);
  });
}

void ShardTransfer::average(const StepContext& context, std::byte* own) {
  const int ranks = collective_.ranks();
  for (std::int64_t offset = 0; plan_round(offset); offset += part_bytes_) {
    move_parts(context, offset, Direction::from_view, [](int) { return true; });
    const std::int64_t values = sizes_[collective_.rank()] / kFloat;
    std::ranges::fill(own_sizes_, values * kFloat);
    collective_.all_to_all(out_.span().data(), sizes_, in_.span().data(), own_sizes_);
    context.threads.run(divide_up(values, kBoxValues), values * ranks, [&](std::int64_t task, int) {
      const std::int64_t first = task * kBoxValues;
      kernels::memory_kernels(context.settings.isa)
          .mean_of_lines({&in_.span()[first * kFloat], DType::f32, values}, ranks,
                         std::min(kBoxValues, values - first),
                         reinterpret_cast<float*>(own + offset) + first);
    });
  }
}

void ShardTransfer::publish(const StepContext& context) {
  const int own = collective_.rank();
  for (std::int64_t offset = 0; plan_round(offset); offset += part_bytes_) {
    move_parts(context, offset, Direction::from_view, [&](int rank) { return rank == own; });
    collective_.all_gather(out_.span().data(), sizes_);
    move_parts(context, offset, Direction::to_view, [&](int rank) { return rank != own; });
  }
}

}  // namespace spanstep::internal
