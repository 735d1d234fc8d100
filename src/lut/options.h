#pragma once

#include "runtime/fields.h"
#include "spanstep/lut.h"

namespace spanstep {

Fields fields_of(LutOptions& options);

}  // namespace spanstep
