// The two large transfers of a sharded step: gradients to their owners, and weights back.
#pragma once

#include "engine/phase.h"
#include "shard/collective.h"

namespace spanstep::internal {

/// Each rank's shards lie end to end in a stream of bytes, row-major whatever their layout. A round
/// moves the next stretch of every stream through a bucket, so that no message or buffer grows with
/// the model.
class ShardTransfer {
 public:
  explicit ShardTransfer(Collective& collective);

  /// The bytes that a shard takes in a stream.
  static std::int64_t stream_bytes(std::int64_t values, DType wire) {
    return round_up(values * size_of(wire), kCacheLine);
  }

  /// After this nothing allocates, for so many shards in streams of at most this length.
  void reserve(std::size_t shards, std::int64_t longest_stream, std::int64_t bucket_bytes);

  void clear();
  /// Appends a shard to its rank's stream, and returns its place there. Ranks come in rising order.
  /// With no data it is zeros.
  std::int64_t add(int rank, const ConstView& view, DType wire);

  /// For streams of float32. Leaves in `own` the mean over all ranks of this rank's stream, summed
  /// in the order of the ranks.
  void average(const StepContext& context, std::byte* own);

  /// Copies each shard from its rank's view to the views of all others.
  void publish(const StepContext& context);

 private:
  struct Segment {
    int rank;
    std::int64_t start;
    ConstView view;
    DType wire;
  };

  /// Sets the parts of the round that starts at this offset. False if all are empty.
  bool plan_round(std::int64_t offset);

  /// Between the views and `out_`, for the ranks that are `wanted`.
  template <class Wanted>
  void move_parts(const StepContext& context, std::int64_t offset, Direction direction,
                  Wanted wanted);
  void move(const StepContext& context, int rank, std::int64_t begin, std::int64_t end,
            std::byte* dense, Direction direction) const;

  Collective& collective_;
  std::vector<Segment> segments_;
  std::vector<std::int64_t> lengths_;
  std::int64_t part_bytes_ = 0;
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> starts_;
  std::vector<std::int64_t> own_sizes_;
  Buffer out_;
  Buffer in_;
};

}  // namespace spanstep::internal
