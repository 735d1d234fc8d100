// Address space that takes memory only where it is written.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>

namespace spanstep::llama {

/// Zeros, at a new address or in place of the pages at `start`.
inline std::byte* map_pages(std::size_t size, std::byte* start = nullptr) {
  const int flags =
      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start == nullptr ? 0 : MAP_FIXED);
  void* pages = mmap(start, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return static_cast<std::byte*>(pages);
}

/// Returns the memory of the whole pages among these bytes, whose contents are no longer needed.
inline void release_pages(std::span<std::byte> bytes) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  if (bytes.size() < lead + page) return;
  const std::span whole = bytes.subspan(lead, (bytes.size() - lead) / page * page);
  madvise(whole.data(), whole.size(), MADV_DONTNEED);
#if defined(MADV_NOHUGEPAGE)
  madvise(whole.data(), whole.size(), MADV_NOHUGEPAGE);  // Or one row would take megabytes.
#endif
}

}  // namespace spanstep::llama
