#include "c_api/rule.h"

#include <memory>

#include "c_api/boundary.h"
#include "engine/rule_json.h"
#include "exec/cpu.h"
#include "exec/threads.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

spanstep_state c_api::to_c(const State& state) {
  spanstep_state result = {};
  for (const StateTensor& tensor : state.tensors()) {
    result.names[result.count] = tensor.name.data();
    result.tensors[result.count++] = to_c(tensor.view);
  }
  return result;
}

State c_api::with_views(State needed, const spanstep_state* host) {
  const spanstep_state& given = required(host, "state");
  if (given.count != std::ssize(needed.tensors())) {
    fail("state: it has ", given.count, " tensors, but the rule needs ", needed.tensors().size());
  }
  for (int i = 0; i < given.count; ++i) {
    StateTensor& tensor = needed.tensors()[i];
    if (given.names[i] != nullptr && tensor.name != given.names[i]) {
      fail("state: tensor ", i, " must be ", tensor.name);
    }
    tensor.view = view_of(&given.tensors[i], tensor.name);
  }
  return needed;
}

namespace {

State state_for(const spanstep_rule* rule, const spanstep_view* weights) {
  const spanstep_rule& parsed = required(rule, "rule");
  return {parsed.rule, view_of(weights, "weights"), parsed.options.precision};
}

/// The rule's options and the call's together.
class CallOptions {
 public:
  CallOptions(const spanstep_rule* rule, const spanstep_update_options* given)
      : executor_(given == nullptr ? nullptr : given->executor),
        options_(required(rule, "rule").options) {
    if (given == nullptr) return;
    options_.lr_scale = given->lr_scale;
    options_.grad_scale = given->grad_scale;
    options_.seed = given->seed;
    options_.output = optional_view(given->output, "output");
    options_.executor = executor_.or_null();
    options_.part = given->part;
    options_.parts = given->parts;
    if (given->shard != nullptr) options_.shard = &(shard_ = from_c(*given->shard));
  }
  CallOptions(const CallOptions&) = delete;

  [[nodiscard]] const UpdateOptions& get() const { return options_; }

 private:
  HostExecutor executor_;
  Shard shard_;
  UpdateOptions options_;
};

}  // namespace

spanstep_status c_api::create_rule(spanstep_rule** out, const RuleParser& parse) {
  return guarded([&] {
    required(out, "out") = nullptr;
    auto handle = std::make_unique<spanstep_rule>();
    UpdateOptions& call = handle->options;
    handle->rule = parse(
        call.precision,
        runtime_fields(call.threads, call.isa).append({{"check_finite", &call.check_finite}}));
    validate(handle->rule);
    call.isa = resolve(call.isa);
    *out = handle.release();
  });
}

spanstep_status spanstep_rule_create(const char* options, spanstep_rule** out) {
  return create_rule(out, [&](Precision& precision, const Fields& more) {
    return parse_rule({"rule", options}, precision, more);
  });
}

void spanstep_rule_destroy(spanstep_rule* rule) { delete rule; }

spanstep_status spanstep_rule_state_bytes(const spanstep_rule* rule, const spanstep_view* weights,
                                          int64_t* bytes) {
  return guarded(
      [&] { required(bytes, "bytes") = static_cast<int64_t>(state_for(rule, weights).bytes()); });
}

spanstep_status spanstep_rule_state(const spanstep_rule* rule, const spanstep_view* weights,
                                    void* memory, int64_t bytes, spanstep_state* state) {
  return guarded([&] {
    State result = state_for(rule, weights);
    if (memory != nullptr || bytes != 0) result.place(bytes_of(memory, bytes, "memory"));
    required(state, "state") = to_c(result);
  });
}

spanstep_status spanstep_rule_scratch_bytes(const spanstep_rule* rule, const spanstep_view* weights,
                                            const spanstep_update_options* options,
                                            int64_t* bytes) {
  return guarded([&] {
    const CallOptions call(rule, options);
    required(bytes, "bytes") =
        static_cast<int64_t>(scratch_bytes(rule->rule, view_of(weights, "weights"), call.get()));
  });
}

spanstep_status spanstep_rule_update(const spanstep_rule* rule, const spanstep_view* weights,
                                     const spanstep_view* grad, const spanstep_state* state,
                                     void* scratch, int64_t scratch_bytes, int64_t step,
                                     const spanstep_update_options* options) {
  return guarded([&] {
    const CallOptions call(rule, options);
    if (update(rule->rule, view_of(weights, "weights"), view_of(grad, "grad"),
               with_views(state_for(rule, weights), state),
               bytes_of(scratch, scratch_bytes, "scratch"), step, call.get())) {
      return SPANSTEP_OK;
    }
    return report(SPANSTEP_SKIPPED,
                  {"the gradient holds NaN, Inf or a value whose square overflows"});
  });
}
