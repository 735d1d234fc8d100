// Where work runs: instruction sets and threads.
#pragma once

#include <cstdint>
#include <vector>

#include "spanstep/version.h"

namespace spanstep {

/// The version of the linked library, such as "0.2.0".
SPANSTEP_API const char* version();

enum class Isa { automatic, baseline, avx2, avx512, neon };

/// The instruction sets that this build has and this CPU runs. `automatic` picks the last.
SPANSTEP_API std::vector<Isa> available_isas();

/// The name that JSON options use: "auto", "baseline", "avx2", "avx512" or "neon".
SPANSTEP_API const char* name_of(Isa isa);

using TaskFunction = void (*)(void* context, std::int64_t task, int worker);

/// A host's thread pool, used in place of OpenMP. Results do not depend on how it schedules.
class SPANSTEP_API Executor {
 public:
  virtual ~Executor() = default;

  /// How many tasks may run at once. At least 1, and the same for as long as it is in use.
  [[nodiscard]] virtual int workers() const = 0;

  /// Calls `function(context, task, worker)` once for each task in [0, task_count), in any order,
  /// and returns when all have ended. Tasks that run at once get different workers in
  /// [0, workers()). Tasks never throw, allocate or wait for each other; `run` must not throw.
  virtual void run(std::int64_t task_count, TaskFunction function, void* context) = 0;
};

}  // namespace spanstep
