// Moves an optimizer's state to and from the dense row-major form, a bounded part at a time.
#pragma once

#include "engine/catalog.h"
#include "engine/definition.h"
#include "simd/grid_lines.h"

namespace spanstep::internal::checkpoint {

/// On a sharded optimizer all ranks make the same calls, and each part passes through all of them.
class StateStream {
 public:
  explicit StateStream(const Catalog& catalog) : catalog_(catalog) {}

  [[nodiscard]] std::span<std::byte> buffer() const { return buffer_.span(); }

  /// Calls `visit(offset, bytes)` for each part of a parameter's tensor in turn: after it is copied
  /// from the state, or before it is copied to it.
  template <class Visit>
  void move(std::size_t param, const StateSpec& spec, DType stored, Direction direction,
            Visit visit) const {
    const kernels::MemoryKernels& memory = kernels::memory_kernels(catalog_.isa());
    std::int64_t offset = 0;
    for (std::size_t number = 0;
         const std::optional<StatePart> part = catalog_.state_part(param, number); ++number) {
      const View& view = part->state[spec.name];
      // All shards have the same, which fits the buffer and is stored once.
      if (number > 0 && spec.axes == StateSpec::Axes::fixed) {
        if (direction == Direction::to_view && part->is_here)
          copy_dense(memory, view, 0, view.size(), buffer().data(), stored, direction);
        continue;
      }
      for (std::int64_t first = 0; first < view.size(); first += kBufferValues) {
        const std::int64_t end = std::min(view.size(), first + kBufferValues);
        const std::span<std::byte> bytes = buffer().first((end - first) * size_of(stored));
        if (direction == Direction::to_view) visit(offset, bytes);
        if (part->is_here) copy_dense(memory, view, first, end, bytes.data(), stored, direction);
        if (direction == Direction::from_view) {
          catalog_.share(bytes, part->owner);
          visit(offset, bytes);
        }
        offset += std::ssize(bytes);
      }
    }
  }

 private:
  static constexpr std::int64_t kBufferValues = 1 << 16;

  const Catalog& catalog_;
  Buffer buffer_{kBufferValues * sizeof(float), {"a checkpoint's buffer"}};
};

}  // namespace spanstep::internal::checkpoint
