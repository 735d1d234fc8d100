#include "simd/finite.h"

#include <atomic>
#include <cmath>

#include "exec/views.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

void check_finite(const ConstView& values, const Subject& subject, const Threads& threads,
                  const kernels::MemoryKernels& memory, double limit, const char* reason) {
  const Sweep sweep(values);
  std::atomic<bool> finite = true;
  threads.run(sweep.tiling.count(), values.size() / 4, [&](std::int64_t task, int /*worker*/) {
    if (!(sum_squares(memory, sweep, task) < limit * limit)) finite = false;
  });
  if (finite) return;

  const FloatMode mode;
  const Grid grid = grid_of(values);
  const Tiling elements(extent_of(values), {1, 1, 1});
  for (std::int64_t index = 0; index < elements.count(); ++index) {
    const Extents at = elements.box(index).first;
    const float value = read_element(grid.address(at), grid.dtype);
    if (std::abs(value) < limit) continue;
    ConstView place = values;
    std::copy(at.end() - values.rank, at.end(), place.shape.begin());
    fail(subject, ": element ", shape_text(place), " is ", value, ", but must be ",
         std::isfinite(value) ? text("below ", limit, " in size", reason) : "finite");
  }
}

}  // namespace spanstep::internal
