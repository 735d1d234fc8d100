// What saving and loading agree on. docs/checkpoints.md specifies it.
#pragma once

#include "kernels/grid_lines.h"
#include "optim/checkpoint/safetensors.h"
#include "optim/options.h"

namespace spanstep::checkpoint {

inline constexpr int kVersion = 1;

inline constexpr const char* kVersionKey = "spanstep.version";
inline constexpr const char* kGroupsKey = "spanstep.groups";
inline constexpr const char* kParamsKey = "spanstep.params";
inline constexpr const char* kOptionsKey = "spanstep.options";
inline constexpr const char* kChecksumKey = "spanstep.checksum";

inline constexpr std::string_view kStep = "step";

/// By `DType`.
inline constexpr std::array<std::string_view, 3> kStoredTypes = {"F32", "BF16", "F16"};

/// Takes each tensor's CRC, in the order of their names.
class Checksum {
 public:
  explicit Checksum(const safetensors::Header& header);
  void add(std::string_view name, std::uint32_t crc);

  /// Eight hexadecimal digits.
  [[nodiscard]] std::string digits() const;

 private:
  std::uint32_t crc_ = 0;
};

/// Moves tensors between their views and the dense row-major form, a bounded part at a time.
class Shuttle {
 public:
  enum Direction { from_view, to_view };
  static constexpr std::int64_t kValues = 1 << 16;

  explicit Shuttle(Isa isa) : kernels_(kernels::memory_kernels(isa)) {}

  [[nodiscard]] std::span<std::byte> buffer() const { return buffer_.span(); }

  /// Calls `visit(offset, bytes)` for each part in turn: after it is copied from the view, or
  /// before it is copied to it.
  template <class Visit>
  void move(const View& view, DType stored, Direction direction, Visit visit) const {
    const Grid grid = grid_of(view);
    const Tiling parts = Tiling::of_volume(extent_of(view), kValues);
    std::int64_t offset = 0;
    for (std::int64_t index = 0; index < parts.count(); ++index) {
      const auto [first, size] = parts.box(index);
      const Grid dense = {buffer().data(), stored, {size[1] * size[2], size[2], 1}};
      const std::span<std::byte> bytes = buffer().first(volume(size) * size_of(stored));
      if (direction == to_view) visit(offset, bytes);
      for (std::int64_t matrix = 0; matrix < size[0]; ++matrix) {
        const kernels::Lines ours = lines_at(dense, {matrix, 0, 0});
        const kernels::Lines theirs = lines_at(grid, {first[0] + matrix, first[1], first[2]});
        kernels_.copy(direction == to_view ? ours : theirs, direction == to_view ? theirs : ours,
                      size[1], size[2]);
      }
      if (direction == from_view) visit(offset, bytes);
      offset += std::ssize(bytes);
    }
  }

 private:
  const kernels::MemoryKernels& kernels_;
  Buffer buffer_{kValues * sizeof(float), {"a checkpoint's buffer"}};
};

}  // namespace spanstep::checkpoint
