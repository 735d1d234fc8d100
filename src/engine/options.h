// The field tables of the options that are not a rule's.
#pragma once

#include "base/fields.h"
#include "spanstep/loss_scaler.h"
#include "spanstep/optimizer.h"
#include "spanstep/update.h"

namespace spanstep::internal {

/// The largest buffer that a transport is given.
inline constexpr std::int64_t kMaxMessageBytes = std::int64_t{1} << 30;

Fields fields_of(OptimizerOptions& options);
/// Those that the ranks of a sharded optimizer must agree on.
Fields shared_fields(OptimizerOptions& options);
/// Those that a step's result depends on, and that checkpoints therefore keep.
Fields stored_fields(OptimizerOptions& options);
Fields fields_of(StepOptions& options);
Fields fields_of(LoadOptions& options);
/// Without the metadata.
Fields fields_of(SaveOptions& options);
Fields fields_of(UpdateOptions& options);
/// Its settings, without the two numbers that change.
Fields fields_of(LossScaler& scaler);

}  // namespace spanstep::internal
