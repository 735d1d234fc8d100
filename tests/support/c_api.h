#pragma once

#include <spanstep/c_api.h>

#include <memory>

#include "support/catch.h"

namespace test {

inline void ok(spanstep_status status) {
  INFO(spanstep_last_error());
  REQUIRE(status == SPANSTEP_OK);
}

inline void refused(spanstep_status status, const std::string& part,
                    spanstep_status expected = SPANSTEP_INVALID_ARGUMENT) {
  const std::string message = spanstep_last_error();
  CAPTURE(message, part);
  CHECK(status == expected);
  CHECK(message.find(part) != std::string::npos);
}

template <class Handle>
auto create(spanstep_status (*make)(const char*, Handle**), void (*destroy)(Handle*),
            const char* options) {
  Handle* handle = nullptr;
  ok(make(options, &handle));
  return std::unique_ptr<Handle, void (*)(Handle*)>(handle, destroy);
}

inline auto create_optimizer(const char* options = nullptr) {
  return create(spanstep_optimizer_create, spanstep_optimizer_destroy, options);
}

/// Runs the tasks backward, and counts the phases.
inline spanstep_executor counting_executor(int& phases) {
  const auto run = [](void* host, int64_t count, spanstep_task task, void* context) {
    ++*static_cast<int*>(host);
    while (count-- > 0) task(context, count, static_cast<int>(count % 2));
  };
  return {run, &phases, 2};
}

}  // namespace test
