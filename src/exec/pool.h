// The library's own threads: for a build without OpenMP, and for a child of `fork`.
#pragma once

#include "spanstep/runtime.h"

namespace spanstep::internal {

/// As `Executor::run`, with the calling thread as worker 0. Like OpenMP, it keeps a team of helpers
/// for each calling thread, which end when that thread does. If the system refuses a thread, the
/// others do its share.
void run_on_pool(int workers, std::int64_t task_count, TaskFunction function, void* context);

/// Whether this process came from a `fork` after the library was loaded.
bool is_forked_child();

}  // namespace spanstep::internal
