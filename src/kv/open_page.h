// The tokens that are not quantized: the sinks in the first slots, and then the newest.
#pragma once

#include "kv/token_lines.h"

namespace spanstep::internal::kv {

/// Like a closed page, it holds each head's keys as [dim, slots] and its values as [slots, dim].
/// Copies share their memory, which may be written only while `memory().is_exclusive()`.
class OpenPage {
 public:
  OpenPage() = default;
  OpenPage(const PageFormat& format, DType dtype, std::int64_t slots)
      : dims_(format.dims), dtype_(dtype), slots_(padded(slots)) {
    if (slots == 0) return;
    const std::int64_t numbers = format.heads * slots_ * (dims_[kKeys] + dims_[kValues]);
    memory_ =
        Shared(tight_buffer(numbers * size_of(dtype) + kernels::kOverreadBytes, {"the open page"}));
  }

  [[nodiscard]] std::int64_t slots() const { return slots_; }
  [[nodiscard]] const Shared<Buffer>& memory() const { return memory_; }

  /// The tokens from `slot` on, for copying.
  [[nodiscard]] kernels::Lines lines(std::int64_t head, Side side, std::int64_t slot) const {
    const std::int64_t head_start = head * (dims_[kKeys] + dims_[kValues]) * slots_;
    if (side == kKeys) return {address(head_start + slot), dtype_, 1, slots_};
    const std::int64_t values_start = head_start + dims_[kKeys] * slots_;
    return {address(values_start + slot * dims_[kValues]), dtype_, dims_[kValues], 1};
  }

  /// `count` tokens from `slot` on, for products: K' or V.
  [[nodiscard]] kernels::StridedRows<const void> matrix(std::int64_t head, Side side,
                                                        std::int64_t slot,
                                                        std::int64_t count) const {
    const void* start = lines(head, side, slot).data;
    if (side == kKeys) return {start, dims_[kKeys], count, slots_};
    return {start, count, dims_[kValues], dims_[kValues]};
  }

 private:
  [[nodiscard]] std::byte* address(std::int64_t index) const {
    return memory_->span().data() + index * size_of(dtype_);
  }

  std::array<std::int64_t, 2> dims_ = {};
  DType dtype_ = DType::f32;
  std::int64_t slots_ = 0;
  Shared<Buffer> memory_;
};

}  // namespace spanstep::internal::kv
