#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/assertion.h"
#include "base/fail.h"
#include "base/poison.h"

namespace spanstep::internal {

inline constexpr std::int64_t kCacheLine = 64;

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return divide_up(value, unit) * unit;
}

/// Reserves by doubling, so that a later `push_back` cannot fail.
template <class List>
void make_room(List& list, std::size_t size) {
  if (size > list.capacity()) list.reserve(2 * size);
}

/// Memory that starts on a cache line.
class Buffer {
 public:
  Buffer() = default;
  /// Pages that nobody writes do not become resident.
  enum class Fill { zeros, none };
  /// From 2 MiB on, `huge_page` streams faster, but takes 2 MiB more of address space.
  enum class Alignment { huge_page, cache_line };

  /// Throws `out_of_memory`, naming `purpose`.
  Buffer(std::size_t bytes, const Subject& purpose, Fill fill = Fill::zeros,
         Alignment widest = Alignment::huge_page);

  void zero() const;

  [[nodiscard]] std::span<std::byte> span() const { return span_; }
  /// What it took from the heap.
  [[nodiscard]] std::int64_t allocated() const { return allocated_; }

  /// Makes it at least this large. The contents are not kept.
  void reserve(std::size_t bytes, const Subject& purpose, Fill fill = Fill::zeros) {
    if (bytes > span_.size()) *this = Buffer(bytes, purpose, fill);
  }

 private:
  struct Release {
    void operator()(void* memory) const { ::operator delete(memory); }
  };

  std::unique_ptr<void, Release> owner_;
  std::span<std::byte> span_;
  std::int64_t allocated_ = 0;
};

/// Hands out consecutive arrays, each on its own cache line. Without memory it only counts, so one
/// function can give both a size and a layout. Under AddressSanitizer a gap follows each array, and
/// touching it is an error for as long as the arena exists.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* memory)
      : start_(memory + (-reinterpret_cast<std::uintptr_t>(memory) & (kCacheLine - 1))) {}

  template <class T>
  T* take(std::int64_t count) {
    std::byte* array = start_ == nullptr ? nullptr : start_ + used_;
    SPANSTEP_ASSERT(count >= 0);
    used_ += round_up(count * static_cast<std::int64_t>(sizeof(T)), kCacheLine);
    if (start_ != nullptr) gaps_.add(start_ + used_);
    used_ += Gaps::kBytes;
    return reinterpret_cast<T*>(array);
  }

  /// Enough for what was taken, wherever the memory starts.
  [[nodiscard]] std::int64_t bytes() const { return used_ + kCacheLine; }

 private:
  std::byte* start_ = nullptr;
  std::int64_t used_ = 0;
  [[no_unique_address]] Gaps gaps_;
};

}  // namespace spanstep::internal
