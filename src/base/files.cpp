#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <tuple>

#include "base/fail.h"

namespace spanstep::internal {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_io(std::string_view action, std::string_view name, std::string_view cause) {
  fail_as(ErrorCode::io, "cannot ", action, ' ', name, ": ", cause);
}

std::string system_cause() { return std::generic_category().message(errno); }

/// Where a save goes: through symbolic links, even to a file that is not there yet. Renaming asks
/// for no right to the file that it replaces, so that is checked here.
fs::path destination(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error && status.type() != fs::file_type::not_found)
    fail_io("write", path.native(), error.message());
  if (!path.has_filename() || (fs::exists(status) && !fs::is_regular_file(status))) {
    fail_io("write", path.native(), "it is not a regular file");
  }
  if (fs::exists(status) && faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0)
    fail_io("write", path.native(), system_cause());
  fs::path real = path;
  while (fs::is_symlink(real, error)) real = real.parent_path() / fs::read_symlink(real);
  return real;
}

/// Gives the open file the mode and the owner of the one at `path`, if there is one. Only root may
/// give a file away, so others keep the group at least.
void inherit(int file, const fs::path& path, mode_t extra) {
  struct stat old = {};
  if (stat(path.c_str(), &old) != 0) return;
  if (fchown(file, old.st_uid, old.st_gid) != 0) std::ignore = fchown(file, -1, old.st_gid);
  fchmod(file, (old.st_mode & 0777) | extra);
}

/// Calls `transfer(done)` until all bytes have moved.
template <class Transfer>
void move_all(std::size_t bytes, std::string_view action, std::string_view name,
              Transfer transfer) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) fail_io(action, name, moved == 0 ? "it ended early" : system_cause());
    done += moved;
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Source::Source(const fs::path& path)
    : name_(path.native()), file_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status = {};
  if (file_.get() < 0 || fstat(file_.get(), &status) != 0) fail_io("read", name_, system_cause());
  if (!S_ISREG(status.st_mode)) fail_io("read", name_, "it is not a regular file");
  size_ = status.st_size;
}

Source::Source(std::span<const std::byte> memory)
    : Source("the buffer", std::ssize(memory), [memory](std::int64_t offset, auto bytes) {
        std::ranges::copy(memory.subspan(offset, bytes.size()), bytes.begin());
      }) {}

Source::Source(std::string name, std::int64_t size, Reader reader)
    : name_(std::move(name)), size_(size), reader_(std::move(reader)) {}

void Source::read(std::int64_t offset, std::span<std::byte> bytes) const {
  if (reader_) return reader_(offset, bytes);
  move_all(bytes.size(), "read", name_, [&](std::size_t done) {
    return pread(file_.get(), bytes.data() + done, bytes.size() - done,
                 offset + static_cast<off_t>(done));
  });
}

// The partial file has a fixed name, so that what a killed save left is reused, not piled up.
Sink::Sink(const fs::path& path)
    : path_(destination(path)),
      partial_(path_.native() + ".partial"),
      file_(
          open(partial_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666)) {
  if (file_.get() < 0) fail_io("write", partial_.native(), system_cause());
  // Some file systems have no locks. A rival may also have renamed the file since it was opened.
  const bool locked_out = flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  struct stat opened = {};
  struct stat named = {};
  if (locked_out || fstat(file_.get(), &opened) != 0 || stat(partial_.c_str(), &named) != 0 ||
      opened.st_ino != named.st_ino) {
    fail_io("write", path_.native(), "another save to it is under way");
  }
  if (ftruncate(file_.get(), 0) != 0) fail_io("write", partial_.native(), system_cause());
  inherit(file_.get(), path_, S_IWUSR);
}

Sink::Sink(std::span<std::byte> memory, std::int64_t needed) : memory_(memory) {
  if (std::ssize(memory) != needed)
    fail("the buffer has ", memory.size(), " bytes, but must have ", needed);
}

Sink::~Sink() {
  if (!partial_.empty()) unlink(partial_.c_str());
}

void Sink::write(std::int64_t offset, std::span<const std::byte> bytes) {
  if (file_.get() < 0) {
    std::ranges::copy(bytes, memory_.begin() + offset);
    return;
  }
  move_all(bytes.size(), "write", path_.native(), [&](std::size_t done) {
    return pwrite(file_.get(), bytes.data() + done, bytes.size() - done,
                  offset + static_cast<off_t>(done));
  });
}

void Sink::commit() {
  if (file_.get() < 0) return;
  const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  inherit(file_.get(), path_, 0);
  if (fsync(file_.get()) != 0 || rename(partial_.c_str(), path_.c_str()) != 0) {
    fail_io("write", path_.native(), system_cause());
  }
  partial_.clear();
  // Makes the new name last. If the folder cannot be synced, a crash still leaves a whole file.
  const Descriptor entries(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  if (entries.get() >= 0) fsync(entries.get());
}

}  // namespace spanstep::internal
