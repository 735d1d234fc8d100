#include "checkpoint/narrow_state.h"

#include "exec/float_mode.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

void convert_moments(const Rule& rule, const State& from, const StatePart& to, Isa isa) {
  const FloatMode mode;
  const StateSpecs specs = definition_of(rule).state(rule, 2);
  const bool widens = find_tensor(from, specs[0].narrow.codes) != nullptr;
  const State& narrow = widens ? from : to.tensors;
  const State& wide = widens ? to.tensors : from;
  kernels::NarrowStrip strip = {.noise_step = 0x9E3779B9};
  while (strip.count < kernels::kMaxNarrow && find_tensor(narrow, specs[strip.count].narrow.codes))
    ++strip.count;

  kernels::WideStrip floats;
  const Tiling strips(to.shard.size, {1, 1, kernels::WideStrip::kLength});
  for (std::int64_t i = 0; volume(to.shard.size) > 0 && i < strips.count(); ++i) {
    const Box own = strips.box(i);
    Extents in_whole = own.first;
    for (int axis = 0; axis < 3; ++axis) in_whole[axis] += to.shard.first[axis];
    const Extents& in_narrow = widens ? in_whole : own.first;
    strip.length = own.size[2];
    strip.noise_start =
        static_cast<std::uint32_t>(row_major_index(to.shard.whole, in_whole)) * strip.noise_step;
    for (int k = 0; k < strip.count; ++k) {
      const View& codes = narrow[specs[k].narrow.codes];
      strip.codes[k] = reinterpret_cast<std::int8_t*>(grid_of(codes).address(in_narrow));
      strip.scales[k] = scales_at(narrow[specs[k].narrow.scales].data, extent_of(codes), in_narrow);
    }
    if (widens) kernels::narrow_kernels(isa).widen(strip, floats, {});
    for (int k = 0; k < strip.count; ++k) {
      const kernels::Lines there =
          lines_at(grid_of(wide[specs[k].name]), widens ? own.first : in_whole);
      const kernels::Lines here = {floats.moments[k]};
      kernels::memory_kernels(isa).copy(widens ? here : there, widens ? there : here, 1,
                                        strip.length);
    }
    if (!widens) kernels::narrow_kernels(isa).narrow(floats, strip, {});
  }
}

}  // namespace spanstep::internal
