#if defined(_WIN32)

#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/system_file.h"

namespace spanstep::internal {
namespace {

namespace fs = std::filesystem;

constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

HANDLE handle_of(const Descriptor& file) { return reinterpret_cast<HANDLE>(file.number); }

std::string system_cause() {
  return std::system_category().message(static_cast<int>(GetLastError()));
}

std::intptr_t open_file(const fs::path& path, DWORD access, DWORD sharing, DWORD disposition) {
  return reinterpret_cast<std::intptr_t>(CreateFileW(path.c_str(), access, sharing, nullptr,
                                                     disposition, FILE_ATTRIBUTE_NORMAL, nullptr));
}

void refuse_folder(std::string_view action, const fs::path& path) {
  std::error_code ignored;
  if (!path.has_filename() || fs::is_directory(path, ignored))
    fail_io(action, path, "it is not a regular file");
}

/// Where a save goes: to the file behind any symbolic links, which the caller must be able to
/// write.
fs::path destination(const fs::path& path) {
  refuse_folder("write", path);
  const DWORD attributes = GetFileAttributesW(path.c_str());
  if (attributes == INVALID_FILE_ATTRIBUTES) return path;
  const Descriptor old(open_file(path, GENERIC_WRITE, kShareAll, OPEN_EXISTING));
  if (old.number == -1) fail_io("write", path, system_cause());
  // Only a link needs resolving, which some RAM disks cannot do.
  if ((attributes & FILE_ATTRIBUTE_REPARSE_POINT) == 0) return path;
  std::wstring real(32768, L'\0');
  real.resize(GetFinalPathNameByHandleW(handle_of(old), real.data(), 32768, FILE_NAME_NORMALIZED));
  if (real.empty()) fail_io("write", path, system_cause());
  return real;
}

/// Calls `ReadFile` or `WriteFile` until all bytes have moved.
template <class Transfer, class Byte>
void move_all(Transfer transfer, const Descriptor& file, std::int64_t offset, std::span<Byte> bytes,
              std::string_view action, const fs::path& path) {
  for (DWORD moved = 0; !bytes.empty(); bytes = bytes.subspan(moved), offset += moved) {
    OVERLAPPED place = {};
    place.Offset = static_cast<DWORD>(offset);
    place.OffsetHigh = static_cast<DWORD>(offset >> 32);
    const auto size = static_cast<DWORD>(std::min<std::size_t>(bytes.size(), 1 << 30));
    if (transfer(handle_of(file), bytes.data(), size, &moved, &place) == 0)
      fail_io(action, path, system_cause());
    if (moved == 0) fail_io(action, path, "it ended early");
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (number != -1) CloseHandle(handle_of(*this));
}

InputFile::InputFile(const fs::path& path) : path_(path), file_(-1) {
  refuse_folder("read", path);
  file_.number = open_file(path, GENERIC_READ, kShareAll, OPEN_EXISTING);
  LARGE_INTEGER size = {};
  if (file_.number == -1 || GetFileSizeEx(handle_of(file_), &size) == 0)
    fail_io("read", path, system_cause());
  size_ = size.QuadPart;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  move_all(ReadFile, file_, offset, bytes, "read", path_);
}

// Shared for deletion alone: it can be renamed while it is open, but not written by a rival.
OutputFile::OutputFile(const fs::path& path)
    : path_(destination(path)),
      partial_(path_.native() + L".partial"),
      file_(open_file(partial_, GENERIC_WRITE, FILE_SHARE_DELETE, CREATE_ALWAYS)) {
  if (file_.number != -1) return;
  if (GetLastError() == ERROR_SHARING_VIOLATION)
    fail_io("write", path_, "another save to it is under way");
  fail_io("write", partial_, system_cause());
}

OutputFile::~OutputFile() {
  if (!partial_.empty()) DeleteFileW(partial_.c_str());
}

void OutputFile::write(std::int64_t offset, std::span<const std::byte> bytes) {
  move_all(WriteFile, file_, offset, bytes, "write", path_);
}

void OutputFile::commit() {
  if (FlushFileBuffers(handle_of(file_)) == 0) fail_io("write", path_, system_cause());
  // The file is whole, so it is kept even if a reader of the old one prevents the renaming.
  const fs::path whole = std::exchange(partial_, {});
  constexpr DWORD kFlags = MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH;
  if (MoveFileExW(whole.c_str(), path_.c_str(), kFlags) == 0) {
    const std::string cause = system_cause();
    fail_io("replace", path_, cause + " The new file is whole, and is kept as " + utf8(whole));
  }
}

}  // namespace spanstep::internal

#endif
