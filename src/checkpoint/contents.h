// A checkpoint, read and verified by itself, before any optimizer is considered.
#pragma once

#include "checkpoint/format.h"

namespace spanstep::internal::checkpoint {

struct StoredParam {
  std::map<std::string_view, const safetensors::Entry*> tensors;  ///< By the state's name.
  std::optional<std::int64_t> step;
  std::optional<std::size_t> group;  ///< Empty in another writer's file.
  std::string_view flaw = {};        ///< A tensor of such a file that holds impossible values.
};

class Contents {
 public:
  /// Reads every byte. Throws if the source is corrupt or from a later version.
  Contents(const Source& source, std::span<std::byte> buffer);

  /// Whether spanstep wrote it. Only then are there `groups` and `options`.
  [[nodiscard]] bool is_native() const { return header.metadata.contains(kVersionKey); }

  safetensors::Header header;
  std::map<std::string, StoredParam, std::less<>> params;
  std::map<const safetensors::Entry*, std::uint32_t> crcs;
  std::vector<Rule> groups;
  OptimizerOptions options;

 private:
  void check_version(const Source& source) const;
  void read_metadata(const Source& source);
};

/// Empty for a type that state cannot have.
std::optional<DType> state_type(const safetensors::Entry& entry);

}  // namespace spanstep::internal::checkpoint
