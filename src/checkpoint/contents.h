// A checkpoint, read and verified by itself, before any optimizer is considered.
#pragma once

#include "base/json.h"
#include "checkpoint/format.h"

namespace spanstep::internal::checkpoint {

struct StoredTensor {
  const safetensors::Entry* entry = nullptr;
  std::uint32_t crc = 0;
  std::int64_t filled_runs = 0;            ///< Those of `kZeroRun` bytes that are not all zeros.
  std::optional<std::int64_t> count = {};  ///< If it is a valid step count.

  // Looked at only in another writer's file, which has no checksum.
  bool is_finite = true;
  bool has_negative = false;
  bool has_zero = false;
};

struct StoredParam {
  /// Null if there is none. The second also looks under the tensor's alias.
  [[nodiscard]] const StoredTensor* find(std::string_view label) const;
  [[nodiscard]] const StoredTensor* find(const StateSpec& spec) const;
  /// As is the state of a table of which sparse gradients have reached few rows.
  [[nodiscard]] bool is_mostly_zeros() const;

  std::map<std::string_view, StoredTensor> tensors;  ///< By the state's name.
  std::optional<StoredTensor> weights;
  std::optional<std::int64_t> step;  ///< Empty if there is no valid one.
  std::optional<std::size_t> group;  ///< Empty in another writer's file.
  std::string order;                 ///< Its `order_of`, if the file says.
  std::string blocks;                ///< Its `blocks_of`, likewise.
};

class Contents {
 public:
  /// Reads every byte. Throws if the source is corrupt or from a later version. In another writer's
  /// file, `is_weights` tells by their names which tensors are weights.
  Contents(const Source& source, std::span<std::byte> buffer,
           const std::function<bool(std::string_view)>& is_weights);

  /// Whether spanstep wrote it. Only then are there `groups` and `options`.
  [[nodiscard]] bool is_native() const;

  /// Whether the first is zero where the second, of the same size, is large enough to matter.
  [[nodiscard]] bool is_zero_beside(const StoredTensor& square, const StoredTensor& moment) const;

  /// Whether a finite value of it would be infinite in that type.
  [[nodiscard]] bool overflows(const StoredTensor& tensor, DType target) const;

  safetensors::Header header;
  std::map<std::string, StoredParam, std::less<>> params;
  std::vector<Rule> groups;
  OptimizerOptions options;

 private:
  using Tensors = std::map<std::string_view, StoredTensor>;

  [[nodiscard]] Tensors read_tensors() const;
  [[nodiscard]] Json parse(const char* key) const;
  /// Checks the version and the checksum. Returns whether the file has weights.
  [[nodiscard]] bool verify(const Tensors& tensors) const;
  void read_options();

  const Source& source_;
  std::span<std::byte> buffer_;
};

/// Empty for a type that state cannot have.
std::optional<DType> state_type(const safetensors::Entry& entry);

}  // namespace spanstep::internal::checkpoint
