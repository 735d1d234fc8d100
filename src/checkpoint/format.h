// What saving and loading agree on. docs/checkpoints.md specifies it.
#pragma once

#include "checkpoint/safetensors.h"
#include "engine/options.h"
#include "engine/state_layout.h"

namespace spanstep::internal::checkpoint {

inline constexpr int kVersion = 1;

inline constexpr const char* kVersionKey = "spanstep.version";
inline constexpr const char* kGroupsKey = "spanstep.groups";
inline constexpr const char* kParamsKey = "spanstep.params";
inline constexpr const char* kOptionsKey = "spanstep.options";
inline constexpr const char* kChecksumKey = "spanstep.checksum";

inline constexpr std::string_view kStep = StateLayout::kStepName;

/// By `DType`.
inline constexpr std::array<std::string_view, 3> kStoredTypes = {"F32", "BF16", "F16"};

/// Takes each tensor's CRC, in the order of their names.
class Checksum {
 public:
  explicit Checksum(const safetensors::Header& header);
  void add(std::string_view name, std::uint32_t crc);

  /// Eight hexadecimal digits.
  [[nodiscard]] std::string digits() const;

 private:
  std::uint32_t crc_ = 0;
};

}  // namespace spanstep::internal::checkpoint
