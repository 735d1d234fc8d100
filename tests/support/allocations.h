#pragma once

#include <cstdint>
#include <functional>

namespace test {

/// How often `action` calls operator new, or malloc from the library, on any thread.
std::int64_t count_allocations(const std::function<void()>& action);

/// Runs `action` while every operator new after the first `allowed` fails.
void with_allocation_limit(std::int64_t allowed, const std::function<void()>& action);

}  // namespace test
