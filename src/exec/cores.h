// How many threads this process can keep busy.
#pragma once

#include <string_view>

namespace spanstep::internal {

/// Those that the calling thread may run on.
int cores_in_mask();

/// Under a container's CPU quota, rounded up; without one, the largest int. The first reads the
/// `cpu.max` of cgroup v2, once, and the second takes that file's text.
int cores_in_quota();
int cores_in_quota(std::string_view cpu_max);

}  // namespace spanstep::internal
