// Bytes to and from files or memory, behind one interface each.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "base/system_file.h"

namespace spanstep::internal {

static_assert(std::endian::native == std::endian::little, "stored formats are little-endian");

class Source {
 public:
  explicit Source(const std::filesystem::path& path);
  explicit Source(std::span<const std::byte> memory);
  /// Bytes from anywhere else.
  using Reader = std::function<void(std::int64_t offset, std::span<std::byte> bytes)>;
  Source(std::string name, std::int64_t size, Reader reader);

  /// For messages: the path, or "the buffer".
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// The caller has checked that the range lies within `size`.
  void read(std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::string name_;
  std::optional<InputFile> file_;
  std::int64_t size_ = 0;
  Reader reader_;  ///< Empty for a file.
};

class Sink {
 public:
  /// Until `commit`, the path keeps what it had.
  explicit Sink(const std::filesystem::path& path) : file_(std::in_place, path) {}
  /// Throws unless `memory` has the `needed` size exactly.
  Sink(std::span<std::byte> memory, std::int64_t needed);

  void write(std::int64_t offset, std::span<const std::byte> bytes);

  /// Returns once the file is on the disk under its path.
  void commit();

 private:
  std::optional<OutputFile> file_;
  std::span<std::byte> memory_;
};

}  // namespace spanstep::internal
