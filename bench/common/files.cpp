#include "common/files.h"

#include <cerrno>
#include <fstream>
#include <iterator>
#include <system_error>

namespace bench {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const fs::path& path, int code) {
  throw std::system_error(code, std::generic_category(), action + (' ' + path.string()));
}

fs::path write_beside(const fs::path& path, const std::string& bytes) {
  if (fs::is_directory(path)) fail("cannot write", path, EISDIR);
  std::error_code ignored;  // Opening the file reports it.
  fs::create_directories(path.parent_path(), ignored);
  fs::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  if (!(file << bytes << std::flush)) fail("cannot write", path, errno);
  return partial;
}

}  // namespace

std::string read_file(const fs::path& path) {
  if (fs::is_directory(path)) fail("cannot read", path, EISDIR);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read", path, errno);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write_file(const fs::path& path, const std::string& bytes) {
  fs::rename(write_beside(path, bytes), path);
}

void check_can_write(const fs::path& path) { fs::remove(write_beside(path, "")); }

}  // namespace bench
