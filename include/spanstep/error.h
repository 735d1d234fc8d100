#pragma once

#include <stdexcept>
#include <string>

#include "spanstep/version.h"

namespace spanstep {

/// The kind of a failure. The values are those of the C interface's statuses.
enum class ErrorCode {
  invalid_argument = 2,
  out_of_memory = 3,
  unsupported = 4,  ///< This CPU or this build cannot do what was asked.
};

/// What the library throws. A call that throws has changed nothing.
class SPANSTEP_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace spanstep
