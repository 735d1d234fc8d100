#include "engine/options.h"

#include "exec/threads.h"

namespace spanstep::internal {

Fields fields_of(OptimizerOptions& options) {
  return runtime_fields(options.threads, options.isa).append_all(shared_fields(options));
}

Fields shared_fields(OptimizerOptions& options) {
  return stored_fields(options).append(
      {{"bucket_bytes", &options.bucket_bytes, between(1024, kMaxMessageBytes)}});
}

Fields stored_fields(OptimizerOptions& options) {
  return {{"check_finite", &options.check_finite},
          {"max_grad_norm", &options.max_grad_norm, kPositive},
          {"seed", &options.seed}};
}

Fields fields_of(StepOptions& options) {
  return {{"lr_scale", &options.lr_scale}, {"grad_scale", &options.grad_scale, kPositive}};
}

Fields fields_of(LoadOptions& options) {
  return {{"partial", &options.partial},
          {"keep_options", &options.keep_options},
          {"weights", &options.weights}};
}

Fields fields_of(SaveOptions& options) { return {{"weights", &options.weights}}; }

Fields fields_of(LossScaler& scaler) {
  return {{"growth_factor", &scaler.growth_factor, at_least(1)},
          {"backoff_factor", &scaler.backoff_factor, {0, 1, true, true}},
          {"growth_interval", &scaler.growth_interval, at_least(1)}};
}

Fields fields_of(UpdateOptions& options) {
  return runtime_fields(options.threads, options.isa)
      .append({{"lr_scale", &options.lr_scale},
               {"grad_scale", &options.grad_scale, kPositive},
               {"part", &options.part},
               {"parts", &options.parts, at_least(1)}});
}

}  // namespace spanstep::internal
