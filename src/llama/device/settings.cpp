#include "llama/device/settings.h"

#include <cctype>
#include <cstdlib>
#include <stdexcept>

#include "ggml-impl.h"

namespace spanstep::llama {

void say(ggml_log_level level, const std::string& message) {
  ggml_log_internal(level, "spanstep: %s\n", message.c_str());
}

std::array<int, 2> bits_from_environment() {
  const char* given = std::getenv("SPANSTEP_KV_BITS");
  std::string text = given == nullptr ? "" : given;
  std::erase_if(text, [](unsigned char c) { return std::isspace(c) != 0; });
  if (text.empty()) return {4, 4};
  const auto is_bits = [](char c) { return c >= '1' && c <= '8'; };
  const bool has_shape = text.size() == 1 || (text.size() == 3 && text[1] == ',');
  if (has_shape && is_bits(text.front()) && is_bits(text.back()))
    return {text.front() - '0', text.back() - '0'};
  throw std::invalid_argument(std::string("SPANSTEP_KV_BITS is \"") + given +
                              "\", but must be a number from 1 to 8, or one for the keys and one "
                              "for the values, such as 5,4");
}

}  // namespace spanstep::llama
