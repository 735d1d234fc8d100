// Memory within an allocation that AddressSanitizer must treat as outside it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#if defined(__SANITIZE_ADDRESS__)
#define SPANSTEP_POISONS
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SPANSTEP_POISONS
#endif
#endif

#if defined(SPANSTEP_POISONS)
#include <sanitizer/asan_interface.h>
#endif

namespace spanstep::internal {

/// Gaps that are poisoned for as long as this exists. Without the sanitizer they have no size.
class Gaps {
 public:
#if defined(SPANSTEP_POISONS)
  static constexpr std::int64_t kBytes = 64;

  Gaps() = default;
  Gaps(Gaps&& other) noexcept { *this = std::move(other); }
  Gaps& operator=(Gaps&& other) noexcept {
    std::swap(first_, other.first_);
    std::swap(end_, other.end_);
    return *this;
  }
  ~Gaps() { __asan_unpoison_memory_region(first_, end_ - first_); }

  /// It lies after all earlier ones.
  void add(std::byte* gap) {
    if (first_ == nullptr) first_ = gap;
    end_ = gap + kBytes;
    __asan_poison_memory_region(gap, kBytes);
  }

 private:
  std::byte* first_ = nullptr;
  std::byte* end_ = nullptr;
#else
  static constexpr std::int64_t kBytes = 0;

  void add(std::byte* /*gap*/) {}
#endif
};

}  // namespace spanstep::internal
