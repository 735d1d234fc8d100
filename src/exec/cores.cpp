#include "exec/cores.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace spanstep::internal {

int cores_in_mask() {
#if defined(__linux__)
  if (cpu_set_t mask; sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

int cores_in_quota(std::string_view cpu_max) {
  // "150000 100000" is so many microseconds in each period of so many; "max 100000" is no quota.
  const char* const end = cpu_max.data() + cpu_max.size();
  int quota = 0;
  int period = 0;
  const char* const gap = std::from_chars(cpu_max.data(), end, quota).ptr;
  if (gap != end) std::from_chars(gap + 1, end, period);
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT_MAX;
}

int cores_in_quota() {
  // No stream, because the stateless call allocates nothing.
  static const int cores = [] {
    const int file = open("/sys/fs/cgroup/cpu.max", O_RDONLY);
    if (file < 0) return INT_MAX;
    std::array<char, 64> line = {};
    const auto length = read(file, line.data(), line.size());
    close(file);
    return cores_in_quota({line.data(), length > 0 ? static_cast<std::size_t>(length) : 0});
  }();
  return cores;
}

}  // namespace spanstep::internal
