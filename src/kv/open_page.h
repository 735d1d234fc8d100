// The tokens that are not quantized: the sinks in the first slots, and then the newest.
#pragma once

#include "kv/token_lines.h"

namespace spanstep::internal::kv {

/// Like a closed page, it holds each head's keys as [dim, slots] and its values as [slots, dim].
class OpenPage {
 public:
  OpenPage() = default;
  OpenPage(const PageFormat& format, DType dtype, std::int64_t slots)
      : dims_(format.dims), dtype_(dtype), slots_(padded(slots)) {
    if (slots == 0) return;
    memory_ = Buffer(format.heads * slots_ * (dims_[kKeys] + dims_[kValues]) * size_of(dtype) +
                         kernels::kOverreach,
                     {"the open page"});
  }

  [[nodiscard]] std::int64_t slots() const { return slots_; }
  [[nodiscard]] const Buffer& memory() const { return memory_; }

  /// The tokens from `slot` on.
  [[nodiscard]] kernels::Lines lines(std::int64_t head, Side side, std::int64_t slot) const {
    const std::int64_t channel = head * (dims_[kKeys] + dims_[kValues]) + side * dims_[kKeys];
    std::byte* start = memory_.span().data() + channel * slots_ * size_of(dtype_);
    return skip(side == kKeys ? columns_of(start, dtype_, slots_)
                              : kernels::Lines{start, dtype_, dims_[kValues]},
                slot);
  }

  [[nodiscard]] kernels::KvMatrix matrix(std::int64_t head, Side side, std::int64_t slot,
                                         std::int64_t count) const {
    const void* start = lines(head, side, slot).data;
    if (side == kKeys) return {start, slots_, dims_[kKeys], count, dtype_};
    return {start, dims_[kValues], count, dims_[kValues], dtype_};
  }

 private:
  std::array<std::int64_t, 2> dims_ = {};
  DType dtype_ = DType::f32;
  std::int64_t slots_ = 0;
  Buffer memory_;
};

}  // namespace spanstep::internal::kv
