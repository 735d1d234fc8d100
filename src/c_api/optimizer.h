#pragma once

#include <memory>
#include <string>

#include "c_api/boundary.h"
#include "spanstep/optimizer.h"

struct spanstep_optimizer {
  spanstep::Optimizer optimizer;
  std::unique_ptr<spanstep::internal::c_api::HostExecutor> executor = {};
  spanstep::LoadReport load_report = {};
  std::string text = {};  ///< Behind the last string that a call gave out.
};

namespace spanstep::internal::c_api {

/// `options`, with those that `json` gives.
OptimizerOptions parse_options(const char* json, OptimizerOptions options);

template <class Id>
void give(Id id, int64_t* out) {
  if (out != nullptr) *out = static_cast<int64_t>(id);
}

/// Converts the arguments of a collective call. If that fails, the other ranks must not wait.
template <class Convert>
auto arguments(const Optimizer& optimizer, Convert convert) {
  try {
    return convert();
  } catch (const std::exception& error) {
    optimizer.cancel(error.what());
    throw;
  }
}

template <class Handle, class Body>
spanstep_status with(Handle* handle, Body body) {
  return guarded([&] { return body(required(handle, "optimizer").optimizer); });
}

}  // namespace spanstep::internal::c_api
