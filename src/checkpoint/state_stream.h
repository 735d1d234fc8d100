// Moves an optimizer's tensors to and from the dense row-major form, a bounded part at a time.
#pragma once

#include "checkpoint/format.h"
#include "engine/catalog.h"
#include "engine/definition.h"
#include "simd/grid_lines.h"

namespace spanstep::internal::checkpoint {

/// Stands for the weights themselves, where a tensor of the state could.
inline constexpr StateSpec kWeights = {};

/// The axes in which a tensor is stored: those that the host declared.
Folding stored_axes(const Folding& declared, const StateSpec& spec, const State& state);

/// For a parameter whose shape alone does not tell the two apart: "rule" if it is stored along the
/// axes that the rule sees, as a view is, and "host" if along others. Else null.
const char* order_of(const Parameter& param);

/// A text that is the same for two parameters if their 8-bit state has the same blocks.
std::string blocks_of(const Parameter& param);

/// On a sharded optimizer all ranks make the same calls, and each part passes through all of them.
class StateStream {
 public:
  static constexpr std::int64_t kBufferValues = 1 << 16;

  /// Runs of zeros need not be copied to a tensor that holds zeros already.
  enum class Zeros { written, skipped };

  explicit StateStream(const Catalog& catalog) : catalog_(catalog) {}

  [[nodiscard]] std::span<std::byte> buffer() const { return buffer_.span(); }

  /// Calls `visit(offset, bytes)` for each part of a parameter's tensor in turn: after it is copied
  /// from the tensor, or before it is copied to it. The elements are in the order of `stored_axes`.
  template <class Visit>
  void move(const Parameter& param, const StateSpec& spec, DType stored, Direction direction,
            Visit visit, Zeros zeros = Zeros::written) const {
    const Folding axes = stored_axes(param.places.folding(), spec,
                                     stand_in != nullptr ? *stand_in : param.state.tensors());
    if (axes.is_in_order()) return move_folded(param, spec, stored, direction, visit, zeros);
    std::int64_t count = 1;
    for (const Folding::Axis& axis : axes.axes()) count *= axis.side;
    for (std::int64_t first = 0; first < count; first += kBufferValues) {
      const std::int64_t end = std::min(count, first + kBufferValues);
      const std::span<std::byte> bytes = buffer().first((end - first) * size_of(stored));
      if (direction == Direction::to_view) visit(first * size_of(stored), bytes);
      // Any part may have some of these elements, and each owner adds its own to the others'.
      for (std::size_t number = 0; const std::optional<Part> part = part_of(param, spec, number);
           ++number) {
        if (part->is_here) copy_permuted(*part, axes, first, end, stored, direction);
        if (direction == Direction::from_view && part->owner)
          catalog_.execution->share(bytes, *part->owner);
      }
      if (direction == Direction::from_view) visit(first * size_of(stored), bytes);
    }
  }

  /// The same in the order of the folded matrices.
  template <class Visit>
  void move_folded(const Parameter& param, const StateSpec& spec, DType stored, Direction direction,
                   Visit visit, Zeros zeros = Zeros::written) const {
    const kernels::MemoryKernels& memory = kernels::memory_kernels(catalog_.isa);
    std::int64_t offset = 0;
    for (std::size_t number = 0; const std::optional<Part> part = part_of(param, spec, number);
         ++number) {
      const View& view = part->view;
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
        const std::int64_t run = zeros == Zeros::skipped ? kZeroRun / size_of(stored) : end - first;
        for (std::int64_t at = first; part->is_here && at < end; at += run) {
          const std::int64_t count = std::min(run, end - at);
          const auto own = bytes.subspan((at - first) * size_of(stored), count * size_of(stored));
          if (zeros == Zeros::written || !are_zeros(own))
            copy_dense(memory, view, at, at + count, own.data(), stored, direction);
        }
        if (direction == Direction::from_view) {
          if (part->owner) catalog_.execution->share(bytes, *part->owner);
          visit(offset, bytes);
        }
        offset += std::ssize(bytes);
      }
    }
  }

  /// If given, it takes the place of the parameter's state, and every rank has all of it.
  const State* stand_in = nullptr;

 private:
  struct Part {
    View view;
    Extents first = {};
    std::optional<int> owner = {};  ///< Empty if every rank has it.
    bool is_here = true;
  };

  [[nodiscard]] std::optional<Part> part_of(const Parameter& param, const StateSpec& spec,
                                            std::size_t number) const;
  /// Between the buffer and those of the stored elements [begin, end) that the part has.
  void copy_permuted(const Part& part, const Folding& folding, std::int64_t begin, std::int64_t end,
                     DType stored, Direction direction) const;

  const Catalog& catalog_;
  Buffer buffer_{kBufferValues * sizeof(double), {"a checkpoint's buffer"}, Buffer::Fill::none};
};

}  // namespace spanstep::internal::checkpoint
