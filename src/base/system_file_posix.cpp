#if !defined(_WIN32)

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>

#include "base/system_file.h"

namespace spanstep::internal {
namespace {

namespace fs = std::filesystem;

static_assert(sizeof(off_t) == 8, "build with _FILE_OFFSET_BITS=64");

int number_of(const Descriptor& file) { return static_cast<int>(file.number); }

std::error_code system_cause() { return {errno, std::generic_category()}; }

/// Where a save goes: through symbolic links, even to a file that is not there yet. Renaming asks
/// for no right to the file that it replaces, so that is checked here.
fs::path destination(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error && status.type() != fs::file_type::not_found) fail_io("write", path, error);
  if (!path.has_filename() || (fs::exists(status) && !fs::is_regular_file(status))) {
    fail_io("write", path, "it is not a regular file");
  }
  if (fs::exists(status)) {
    // Not by faccessat, whose AT_EACCESS Android refuses.
    const Descriptor old(open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK));
    if (old.number < 0) fail_io("write", path, system_cause());
  }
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

/// On macOS, fsync leaves the data in the drive's cache. Not every file system there has the
/// remedy.
bool flush_to_disk(int file) {
#if defined(F_FULLFSYNC)
  if (fcntl(file, F_FULLFSYNC) == 0) return true;
#endif
  return fsync(file) == 0;
}

/// Calls `transfer(done)` until all bytes have moved.
template <class Transfer>
void move_all(std::size_t bytes, std::string_view action, const fs::path& name, Transfer transfer) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved == 0) fail_io(action, name, "it ended early");
    if (moved < 0) fail_io(action, name, system_cause());
    done += moved;
  }
}

}  // namespace

Descriptor::~Descriptor() {
  if (number >= 0) close(number_of(*this));
}

InputFile::InputFile(const fs::path& path)
    : path_(path), file_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status = {};
  if (file_.number < 0 || fstat(number_of(file_), &status) != 0)
    fail_io("read", path, system_cause());
  if (!S_ISREG(status.st_mode)) fail_io("read", path, "it is not a regular file");
  size_ = status.st_size;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  move_all(bytes.size(), "read", path_, [&](std::size_t done) {
    return pread(number_of(file_), bytes.data() + done, bytes.size() - done,
                 offset + static_cast<off_t>(done));
  });
}

OutputFile::OutputFile(const fs::path& path)
    : path_(destination(path)),
      partial_(path_.native() + ".partial"),
      file_(
          open(partial_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0666)) {
  const int file = number_of(file_);
  if (file < 0) fail_io("write", partial_, system_cause());
  // Some file systems have no locks. A rival may also have renamed the file since it was opened.
  const bool locked_out = flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  struct stat opened = {};
  struct stat named = {};
  if (locked_out || fstat(file, &opened) != 0 || stat(partial_.c_str(), &named) != 0 ||
      opened.st_ino != named.st_ino) {
    fail_io("write", path_, "another save to it is under way");
  }
  if (ftruncate(file, 0) != 0) fail_io("write", partial_, system_cause());
  inherit(file, path_, S_IWUSR);
}

OutputFile::~OutputFile() {
  if (!partial_.empty()) unlink(partial_.c_str());
}

void OutputFile::write(std::int64_t offset, std::span<const std::byte> bytes) {
  move_all(bytes.size(), "write", path_, [&](std::size_t done) {
    return pwrite(number_of(file_), bytes.data() + done, bytes.size() - done,
                  offset + static_cast<off_t>(done));
  });
}

void OutputFile::commit() {
  const fs::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  inherit(number_of(file_), path_, 0);
  if (!flush_to_disk(number_of(file_)) || rename(partial_.c_str(), path_.c_str()) != 0) {
    fail_io("write", path_, system_cause());
  }
  partial_.clear();
  // Makes the new name last. If the folder cannot be synced, a crash still leaves a whole file.
  const Descriptor entries(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
  if (entries.number >= 0) flush_to_disk(number_of(entries));
}

}  // namespace spanstep::internal

#endif
