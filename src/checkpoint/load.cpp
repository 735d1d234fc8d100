#include "checkpoint/load.h"

#include "base/crc32.h"

namespace spanstep::internal::checkpoint {

void Loader::read(std::size_t param, const StateSpec& spec, const StoredTensor& stored) const {
  std::uint32_t crc = 0;
  stream_.move(param, spec, *state_type(*stored.entry), Direction::to_view,
               [&](std::int64_t offset, std::span<std::byte> part) {
                 source_.read(contents_.header.data_start + stored.entry->begin + offset, part);
                 crc = crc32(part, crc);
               });
  if (crc != stored.crc)
    fail_as(ErrorCode::io, source_.name(), ": it changed while it was being loaded; load again");
}

void Loader::fill(const LoadPlan::Match& match) const {
  ParamState& state = catalog_.params[match.param].state;
  if (!match.is_blank) state.wake();
  state.set_steps(match.step);
  catalog_.execution->param_changed(match.param);
  if (with_weights_) read(match.param, kWeights, *match.stored->weights);
  if (state.is_blank()) return;
  for_each_tensor(catalog_, match.param, [&](std::size_t, const StateSpec& spec, const View& view) {
    const auto stored = match.stored->tensors.find(spec.name);
    if (stored != match.stored->tensors.end()) return read(match.param, spec, stored->second);
    stream_.move_folded(
        match.param, spec, view.dtype, Direction::to_view,
        [](std::int64_t, std::span<std::byte> part) { std::ranges::fill(part, std::byte{0}); });
  });
}

}  // namespace spanstep::internal::checkpoint
