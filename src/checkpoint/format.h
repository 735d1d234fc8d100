// What saving and loading agree on. docs/checkpoints.md specifies it.
#pragma once

#include <algorithm>

#include "checkpoint/safetensors.h"
#include "engine/options.h"
#include "engine/state_layout.h"

namespace spanstep::internal::checkpoint {

inline constexpr int kVersion = 2;

inline constexpr std::string_view kKeyPrefix = "spanstep.";

inline constexpr const char* kVersionKey = "spanstep.version";
inline constexpr const char* kGroupsKey = "spanstep.groups";
inline constexpr const char* kParamsKey = "spanstep.params";
inline constexpr const char* kOptionsKey = "spanstep.options";
inline constexpr const char* kContentsKey = "spanstep.contents";  ///< From version 2 on.
inline constexpr const char* kChecksumKey = "spanstep.checksum";

inline constexpr std::string_view kStep = StateLayout::kStepName;
/// The `Fingerprints` of weights over which a rule's own average has been written.
inline constexpr std::string_view kAverageInWeights = "average-in-weights";

/// By `DType`.
inline constexpr std::array<std::string_view, 5> kStoredTypes = {"F32", "BF16", "F16", "F64", "I8"};

/// Zeros are looked for in runs of so many bytes.
inline constexpr std::int64_t kZeroRun = 1024;

inline bool are_zeros(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte byte) { return byte == std::byte{0}; });
}

/// Eight hexadecimal digits, as that version defines them. `crc_of` gives that of a tensor's bytes,
/// and `keys` are those of the host's metadata. A key that is missing counts as empty.
std::string checksum(int version, const safetensors::Header& header,
                     std::span<const std::string> keys,
                     const std::function<std::uint32_t(const std::string& tensor)>& crc_of);

}  // namespace spanstep::internal::checkpoint
