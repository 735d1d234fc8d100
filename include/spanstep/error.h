#pragma once

#include <stdexcept>
#include <string>
#include <system_error>

#include "spanstep/version.h"

namespace spanstep {

/// The kind of a failure. The values are those of the C interface's statuses.
enum class ErrorCode {
  invalid_argument = 2,
  out_of_memory = 3,
  unsupported = 4,  ///< This CPU, build or release cannot do what was asked.
  io = 6,           ///< A file could not be read or written, or a transport failed.
  corrupt = 7,      ///< Stored bytes are cut short, damaged or not of the format.
  mismatch = 8,     ///< A sound checkpoint does not suit the parameters, or ranks disagree.
};

/// What the library throws, except for `std::bad_alloc` when even small allocations fail. A call
/// that throws has changed nothing, unless a file changed while it loaded or a transport failed.
class SPANSTEP_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, std::error_code cause = {})
      : std::runtime_error(message), code_(code), cause_(cause) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }
  /// The system's own error behind an `io` failure, if there is one.
  [[nodiscard]] std::error_code cause() const noexcept { return cause_; }

 private:
  ErrorCode code_;
  std::error_code cause_;
};

}  // namespace spanstep
