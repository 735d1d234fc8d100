// The whole C++ interface, except the headers that need another library: eigen.h, ensmallen.h,
// ggml.h and mpi.h.
#pragma once

#include "spanstep/array.h"
#include "spanstep/custom_rule.h"
#include "spanstep/error.h"
#include "spanstep/kv_cache.h"
#include "spanstep/loss_scaler.h"
#include "spanstep/lut.h"
#include "spanstep/optimizer.h"
#include "spanstep/recipes.h"
#include "spanstep/rules.h"
#include "spanstep/runtime.h"
#include "spanstep/schedule.h"
#include "spanstep/shard.h"
#include "spanstep/state.h"
#include "spanstep/transport.h"
#include "spanstep/update.h"
#include "spanstep/view.h"
