#pragma once

#include "checkpoint/format.h"
#include "checkpoint/state_stream.h"

namespace spanstep::internal::checkpoint {

/// Lays a checkpoint out, and then writes it.
class Saver {
 public:
  Saver(const Catalog& catalog, const SaveOptions& options);

  [[nodiscard]] std::int64_t bytes() const { return header_.data_start + data_bytes_; }

  /// A rank without a sink only lends its state.
  void write(Sink* sink);

 private:
  /// A tensor, or else whole numbers.
  struct Content {
    const Parameter* param = nullptr;
    StateSpec spec = {};
    DType dtype = DType::f32;
    std::vector<std::uint64_t> numbers = {};
    std::uint32_t crc = 0;
  };

  void add(const std::string& name, const safetensors::Entry& entry, const Content& content);
  void add_metadata(const Catalog& catalog, const SaveOptions& options);

  StateStream stream_;
  safetensors::Header header_;
  std::map<std::string, Content> contents_;
  std::vector<std::string> keys_;  ///< Of the host's metadata.
  std::int64_t data_bytes_ = 0;
};

}  // namespace spanstep::internal::checkpoint
