// Command-line flags of the form --name VALUE or --name=VALUE.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace bench {

struct Flag {
  std::string name;
  std::variant<std::string*, std::int64_t*, double*> target;  ///< A double must be positive.
  std::string help;
  std::int64_t least = 0;
  std::int64_t most = 1 << 30;
  std::string kind = "PATH";  ///< What the help calls a value that is text.
};

/// Assigns the flags' targets, and throws for an unknown flag or a bad value. After --help it has
/// printed `usage` and the flags with their defaults, and returns false.
bool parse_flags(std::span<char*> arguments, const std::vector<Flag>& flags,
                 const std::string& usage);

/// The whole of a `main`: an exception becomes a message and the status 1.
int run_program(int argc, char** argv, void (*program)(std::span<char*> arguments));

}  // namespace bench
