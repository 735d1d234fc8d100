#pragma once

#include <cstdint>

namespace spanstep::internal::kernels {

/// What one step does with a buffer of past moments. It is the parameter's carry.
struct SlotPlan {
  std::int64_t pitch = 0;   ///< Elements from slot to slot.
  std::int64_t filled = 0;  ///< With this step's entry.
  std::int64_t filled_before = 0;
  std::int64_t written = -1;  ///< The slot that takes this step's moments, if any.
};

/// How many elements ahead slots are prefetched: they are more streams than the CPU follows.
inline constexpr std::int64_t kSlotsAhead = 192;

}  // namespace spanstep::internal::kernels
