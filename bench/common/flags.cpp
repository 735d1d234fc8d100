#include "common/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <stdexcept>

namespace bench {
namespace {

void assign(const Flag& flag, const std::string& value) {
  if (std::string* const* text = std::get_if<std::string*>(&flag.target)) {
    **text = value;
    return;
  }
  const char* end = value.data() + value.size();
  if (double* const* real = std::get_if<double*>(&flag.target)) {
    if (std::from_chars(value.data(), end, **real).ptr == end && **real > 0 &&
        std::isfinite(**real))
      return;
    throw std::runtime_error(flag.name + " is \"" + value + "\", but must be a positive number");
  }
  std::int64_t number = 0;
  const auto [stop, error] = std::from_chars(value.data(), end, number);
  if (error != std::errc() || stop != end || number < flag.least || number > flag.most) {
    throw std::runtime_error(flag.name + " is \"" + value + "\", but must be a whole number from " +
                             std::to_string(flag.least) + " to " + std::to_string(flag.most));
  }
  *std::get<std::int64_t*>(flag.target) = number;
}

void print_help(const std::vector<Flag>& flags, const std::string& usage) {
  std::printf("%s\n\n", usage.c_str());
  for (const Flag& flag : flags) {
    std::int64_t* const* number = std::get_if<std::int64_t*>(&flag.target);
    std::string* const* text = std::get_if<std::string*>(&flag.target);
    const std::string preset =
        number != nullptr ? std::to_string(**number) : (text != nullptr ? **text : "");
    std::printf("  %-16s %s%s\n", (flag.name + ' ' + (text != nullptr ? flag.kind : "N")).c_str(),
                flag.help.c_str(), preset.empty() ? "" : (" (" + preset + ")").c_str());
  }
}

}  // namespace

bool parse_flags(std::span<char*> arguments, const std::vector<Flag>& flags,
                 const std::string& usage) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string argument = arguments[i];
    if (argument == "--help" || argument == "-h") {
      print_help(flags, usage);
      return false;
    }
    const std::size_t equals = argument.find('=');
    const auto flag = std::ranges::find(flags, argument.substr(0, equals), &Flag::name);
    if (flag == flags.end()) {
      throw std::runtime_error("unknown argument \"" + argument + "\"; --help lists the flags");
    }
    std::string value;
    if (equals != std::string::npos) {
      value = argument.substr(equals + 1);
    } else if (i + 1 < arguments.size()) {
      value = arguments[++i];
    }
    if (value.empty()) throw std::runtime_error(flag->name + " needs a value");
    assign(*flag, value);
  }
  return true;
}

int run_program(int argc, char** argv, void (*program)(std::span<char*> arguments)) {
  try {
    program({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

}  // namespace bench
