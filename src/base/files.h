// Bytes to and from files or memory, behind one interface each.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>

namespace spanstep::internal {

static_assert(std::endian::native == std::endian::little, "stored formats are little-endian");

/// An open file, or none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

class Source {
 public:
  /// Stays the same file, even if its path is replaced meanwhile.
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
  Descriptor file_;
  std::int64_t size_ = 0;
  Reader reader_;  ///< Empty for a file.
};

class Sink {
 public:
  /// Writes PATH.partial, which `commit` renames. Until then the path keeps what it had.
  explicit Sink(const std::filesystem::path& path);
  /// Throws unless `memory` has the `needed` size exactly.
  Sink(std::span<std::byte> memory, std::int64_t needed);
  Sink(const Sink&) = delete;
  ~Sink();

  void write(std::int64_t offset, std::span<const std::byte> bytes);

  /// Returns once the file is on the disk under its path.
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;  ///< Empty once there is nothing to clean up.
  Descriptor file_;
  std::span<std::byte> memory_;
};

}  // namespace spanstep::internal
