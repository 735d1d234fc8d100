#include "support/allocations.h"

#include <atomic>
#include <cstdlib>
#include <limits>
#include <new>

namespace {

constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();
std::atomic<std::int64_t> calls = 0;
std::atomic<std::int64_t> limit = kUnlimited;

/// Counts the call too.
bool is_refused(std::size_t bytes) {
  return calls.fetch_add(1, std::memory_order_relaxed) >= limit || std::uint64_t{bytes} >> 38 != 0;
}

}  // namespace

// The linker's --wrap sends the static library's calls, Eigen's among them, through here.
// NOLINTBEGIN(clang-diagnostic-reserved-identifier)
extern "C" void* __real_malloc(std::size_t bytes);
extern "C" void* __wrap_malloc(std::size_t bytes) {
  calls.fetch_add(1, std::memory_order_relaxed);
  return __real_malloc(bytes);
}
extern "C" void* __real_calloc(std::size_t count, std::size_t size);
extern "C" void* __wrap_calloc(std::size_t count, std::size_t size) {
  return is_refused(count * size) ? nullptr : __real_calloc(count, size);
}
// NOLINTEND(clang-diagnostic-reserved-identifier)

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return is_refused(bytes) ? nullptr : __real_malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

std::int64_t test::count_allocations(const std::function<void()>& action) {
  const std::int64_t before = calls;
  action();
  return calls - before;
}

void test::with_allocation_limit(std::int64_t allowed, const std::function<void()>& action) {
  struct Lift {
    ~Lift() { limit = kUnlimited; }
  } const lift;
  limit = calls + allowed;
  action();
}
