#pragma once

#include <filesystem>
#include <random>
#include <string>

namespace test {

/// A new folder that goes away with its contents.
struct ScratchFolder {
  ScratchFolder() {
    std::random_device random;
    do {
      path = std::filesystem::temp_directory_path() / ("spanstep-" + std::to_string(random()));
    } while (!create_directory(path));
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() { remove_all(path); }

  std::filesystem::path path;
};

}  // namespace test
