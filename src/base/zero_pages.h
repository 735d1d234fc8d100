#pragma once

#include <cstdlib>

#include "base/memory.h"

namespace spanstep::internal {

/// Zeros that start on a cache line. If they are many, only the pages that are written become
/// resident.
class ZeroPages {
 public:
  enum class Use { unknown, scattered, dense };

  /// Throws `out_of_memory`, naming `purpose`.
  ZeroPages(std::size_t bytes, const Subject& purpose);

  [[nodiscard]] std::span<std::byte> span() const { return span_; }

  /// Picks the size of the pages, before they are written. The contents stay, and so does `dense`.
  void expect(Use use);

 private:
  struct Release {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::unique_ptr<void, Release> owner_;
  std::span<std::byte> span_;
  Use use_ = Use::unknown;
};

}  // namespace spanstep::internal
