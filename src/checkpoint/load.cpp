#include "checkpoint/load.h"

#include "base/crc32.h"

namespace spanstep::internal::checkpoint {

void Loader::fill(const LoadPlan::Match& match) const {
  for_each_tensor(catalog_, match.param, [&](std::size_t, const StateSpec& spec, const View& view) {
    const auto stored = match.stored->tensors.find(spec.name);
    if (stored == match.stored->tensors.end()) {
      stream_.move(
          match.param, spec, view.dtype, Direction::to_view,
          [](std::int64_t, std::span<std::byte> part) { std::ranges::fill(part, std::byte{0}); });
      return;
    }
    const safetensors::Entry& entry = *stored->second.entry;
    std::uint32_t crc = 0;
    stream_.move(match.param, spec, *state_type(entry), Direction::to_view,
                 [&](std::int64_t offset, std::span<std::byte> part) {
                   source_.read(contents_.header.data_start + entry.begin + offset, part);
                   crc = crc32(part, crc);
                 });
    if (crc != stored->second.crc) {
      fail_as(ErrorCode::io, source_.name(), ": it changed while it was being loaded; load again");
    }
  });
}

}  // namespace spanstep::internal::checkpoint
