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
  return {{"lr_scale", &options.lr_scale}, {"grad_scale", &options.grad_scale}};
}

Fields fields_of(LoadOptions& options) {
  return {{"partial", &options.partial}, {"keep_options", &options.keep_options}};
}

Fields fields_of(UpdateOptions& options) {
  return runtime_fields(options.threads, options.isa)
      .append({{"lr_scale", &options.lr_scale},
               {"grad_scale", &options.grad_scale},
               {"part", &options.part},
               {"parts", &options.parts, at_least(1)}});
}

}  // namespace spanstep::internal
