#include "base/memory.h"

#include <cstring>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace spanstep::internal {

Buffer::Buffer(std::size_t bytes, const Subject& purpose, Fill fill, Alignment widest) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const std::size_t alignment =
      widest == Alignment::huge_page && bytes >= kHugePage ? kHugePage : kCacheLine;
  std::size_t room = bytes + alignment;
  owner_.reset(::operator new(room, std::nothrow));
  if (!owner_) fail_as(ErrorCode::out_of_memory, "no memory for ", bytes, " bytes of ", purpose);
  allocated_ = static_cast<std::int64_t>(room);
  void* start = owner_.get();
  std::align(alignment, bytes, start, room);
#if defined(MADV_HUGEPAGE)
  // Fewer TLB misses in streams and in matrix columns. Only a hint, so a refusal is no failure.
  if (alignment == kHugePage) madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  span_ = {static_cast<std::byte*>(start), bytes};
  if (fill == Fill::zeros) zero();
}

void Buffer::zero() const {
  if (!span_.empty()) std::memset(span_.data(), 0, span_.size());
}

}  // namespace spanstep::internal
