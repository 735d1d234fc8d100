// A checkpoint, read and verified by itself, before any optimizer is considered.
#pragma once

#include "checkpoint/format.h"

namespace spanstep::internal::checkpoint {

struct StoredTensor {
  const safetensors::Entry* entry = nullptr;
  std::uint32_t crc = 0;

  // Looked at only in another writer's file, which has no checksum.
  bool is_finite = true;
  bool has_negative = false;
  bool has_zero = false;
};

struct StoredParam {
  std::map<std::string_view, StoredTensor> tensors;  ///< By the state's name.
  std::optional<std::int64_t> step;                  ///< Empty if there is no valid one.
  std::optional<std::size_t> group;                  ///< Empty in another writer's file.
};

class Contents {
 public:
  /// Reads every byte. Throws if the source is corrupt or from a later version.
  Contents(const Source& source, std::span<std::byte> buffer);

  /// Whether spanstep wrote it. Only then are there `groups` and `options`.
  [[nodiscard]] bool is_native() const { return header.metadata.contains(kVersionKey); }

  /// Whether the first is zero where the second, of the same size, is large enough to matter.
  [[nodiscard]] bool is_zero_beside(const StoredTensor& square, const StoredTensor& moment) const;

  safetensors::Header header;
  std::map<std::string, StoredParam, std::less<>> params;
  std::vector<Rule> groups;
  OptimizerOptions options;

 private:
  void check_version() const;
  void read_metadata();

  const Source& source_;
  std::span<std::byte> buffer_;
};

/// Empty for a type that state cannot have.
std::optional<DType> state_type(const safetensors::Entry& entry);

}  // namespace spanstep::internal::checkpoint
