#pragma once

#include <functional>
#include <memory>

#include "spanstep/c_api.h"
#include "spanstep/transport.h"

namespace spanstep::internal::c_api {

/// Exported for the MPI component alone.
SPANSTEP_API spanstep_status
create_sharded(const std::function<std::unique_ptr<Transport>()>& make_transport,
               const char* options, spanstep_optimizer** out);

}  // namespace spanstep::internal::c_api
