// All that differs between systems' files. It is in system_file_posix.cpp or
// system_file_windows.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/fail.h"

namespace spanstep::internal {

inline std::string utf8(const std::filesystem::path& path) {
  const std::u8string bytes = path.u8string();
  return {bytes.begin(), bytes.end()};
}

[[noreturn]] inline void fail_io(std::string_view action, const std::filesystem::path& path,
                                 std::string_view cause) {
  fail_as(ErrorCode::io, "cannot ", action, ' ', utf8(path), ": ", cause);
}

[[noreturn]] inline void fail_io(std::string_view action, const std::filesystem::path& path,
                                 std::error_code cause) {
  throw Error(ErrorCode::io, text("cannot ", action, ' ', utf8(path), ": ", cause.message()),
              cause);
}

/// An open file, or -1.
struct Descriptor {
  explicit Descriptor(std::intptr_t opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor();

  std::intptr_t number;
};

/// Stays the same file, even if its path is replaced meanwhile.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] std::int64_t size() const { return size_; }
  void read(std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
  std::int64_t size_ = 0;
};

/// Writes PATH.partial, which `commit` renames. Until then the path keeps what it had. The name is
/// fixed, so that what a killed save left is reused, not piled up.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  ~OutputFile();

  void write(std::int64_t offset, std::span<const std::byte> bytes);
  /// Returns once the file is on the disk under its path.
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;  ///< Empty once there is nothing to clean up.
  Descriptor file_;
};

}  // namespace spanstep::internal
