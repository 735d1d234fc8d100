// What every C function does at the boundary: no exception passes, and no null pointer.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>
#include <type_traits>

#include "base/fail.h"
#include "exec/float_mode.h"
#include "spanstep/c_api.h"
#include "spanstep/runtime.h"
#include "spanstep/view.h"

namespace spanstep::internal::c_api {

/// Records the parts as this thread's last error, cut short if they are very long.
spanstep_status report(spanstep_status status,
                       std::initializer_list<std::string_view> parts) noexcept;

/// Records the exception in flight.
spanstep_status report_exception() noexcept;

/// Runs a body that returns a status or nothing.
template <class Body>
spanstep_status guarded(Body body) noexcept {
  const FloatMode mode(FloatMode::keep);
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return SPANSTEP_OK;
    } else {
      return body();
    }
  } catch (...) {
    return report_exception();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(name, " is a null pointer");
  return *pointer;
}

/// Paths are UTF-8 on every system.
inline std::filesystem::path path_from(const char* path) {
  return reinterpret_cast<const char8_t*>(&required(path, "path"));
}

/// A view that is required to be there and to have a valid shape.
View view_of(const spanstep_view* view, std::string_view name);

/// The same, but null gives "none".
inline View optional_view(const spanstep_view* view, std::string_view name) {
  return view == nullptr ? View() : view_of(view, name);
}

spanstep_view to_c(const View& view);

std::span<std::byte> bytes_of(void* memory, std::int64_t bytes, std::string_view name);

class HostExecutor final : public Executor {
 public:
  /// Null stands for OpenMP.
  explicit HostExecutor(const spanstep_executor* host);

  [[nodiscard]] Executor* or_null() { return host_.run == nullptr ? nullptr : this; }

  [[nodiscard]] int workers() const override { return host_.workers; }
  void run(std::int64_t task_count, TaskFunction function, void* context) override {
    host_.run(host_.host, task_count, function, context);
  }

 private:
  spanstep_executor host_ = {};
};

}  // namespace spanstep::internal::c_api
