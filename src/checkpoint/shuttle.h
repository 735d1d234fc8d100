// Moves an optimizer's state to and from the dense row-major form, a bounded part at a time.
#pragma once

#include "optimizer/registry.h"
#include "shard/sharding.h"

namespace spanstep::internal::checkpoint {

inline constexpr std::int64_t kBufferValues = 1 << 16;

/// On a sharded optimizer all ranks make the same calls, and each part passes through all of them.
class Shuttle {
 public:
  explicit Shuttle(const Registry& registry)
      : registry_(registry), kernels_(kernels::memory_kernels(registry.isa)) {}

  [[nodiscard]] std::span<std::byte> buffer() const { return buffer_.span(); }

  /// Calls `visit(offset, bytes)` for each part of a parameter's tensor in turn: after it is copied
  /// from the state, or before it is copied to it.
  template <class Visit>
  void move(std::size_t param, std::string_view label, DType stored, Direction direction,
            Visit visit) const {
    Sharding* sharding = registry_.sharding.get();
    std::int64_t offset = 0;
    const auto move_shard = [&](const State& state, int owner) {
      const View& view = state[label];
      const bool is_here = sharding == nullptr || sharding->collective().rank() == owner;
      for (std::int64_t first = 0; first < view.size(); first += kBufferValues) {
        const std::int64_t end = std::min(view.size(), first + kBufferValues);
        const std::span<std::byte> bytes = buffer().first((end - first) * size_of(stored));
        if (direction == Direction::to_view) visit(offset, bytes);
        if (is_here) copy_dense(kernels_, view, first, end, bytes.data(), stored, direction);
        if (direction == Direction::from_view) {
          if (sharding != nullptr) {
            sharding->collective().sync();
            sharding->collective().broadcast(bytes, owner);
          }
          visit(offset, bytes);
        }
        offset += std::ssize(bytes);
      }
    };
    if (sharding == nullptr) return move_shard(registry_.params[param].state, 0);
    sharding->for_each_state(param, move_shard);
  }

 private:
  const Registry& registry_;
  const kernels::MemoryKernels& kernels_;
  Buffer buffer_{kBufferValues * sizeof(float), {"a checkpoint's buffer"}};
};

}  // namespace spanstep::internal::checkpoint
