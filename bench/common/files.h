#pragma once

#include <filesystem>
#include <string>

namespace bench {

/// All three throw with the path and the system's reason.
std::string read_file(const std::filesystem::path& path);

/// Replaces the file in one go, so that it is never half written.
void write_file(const std::filesystem::path& path, const std::string& bytes);

/// Lets a long run fail at its start if its result could not be saved.
void check_can_write(const std::filesystem::path& path);

}  // namespace bench
