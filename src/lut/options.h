#pragma once

#include "base/fields.h"
#include "spanstep/lut.h"

namespace spanstep::internal {

Fields fields_of(LutOptions& options);

}  // namespace spanstep::internal
