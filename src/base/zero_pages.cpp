#include "base/zero_pages.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace spanstep::internal {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

}  // namespace

ZeroPages::ZeroPages(std::size_t bytes, const Subject& purpose) {
  const std::size_t alignment = bytes >= kHugePageBytes ? kHugePageBytes : kCacheLine;
  std::size_t room = bytes + alignment;
  owner_.reset(std::calloc(room, 1));
  if (!owner_) fail_as(ErrorCode::out_of_memory, "no memory for ", bytes, " bytes of ", purpose);
  void* start = owner_.get();
  std::align(alignment, bytes, start, room);
  span_ = {static_cast<std::byte*>(start), bytes};
}

void ZeroPages::expect(Use use) {
  if (use <= use_ || span_.size() < kHugePageBytes) return;
  use_ = use;
#if defined(MADV_HUGEPAGE)
  // Huge pages save TLB misses, but one written row would make 2 MiB resident. Only a hint, so a
  // refusal is no failure.
  const std::size_t whole = span_.size() / kHugePageBytes * kHugePageBytes;
  madvise(span_.data(), whole, use == Use::dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  // Linux splits a huge page that is read before it is written, so each gets an idle write.
  for (std::size_t at = 0; use == Use::dense && at < whole; at += kHugePageBytes)
    __atomic_fetch_or(reinterpret_cast<volatile int*>(&span_[at]), 0, __ATOMIC_RELAXED);
#endif
}

}  // namespace spanstep::internal
