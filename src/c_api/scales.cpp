// What gives a step its lr_scale and its grad_scale.

#include "base/json_options.h"
#include "c_api/boundary.h"
#include "engine/options.h"
#include "spanstep/schedule.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

spanstep_status spanstep_schedule(const char* schedule, int64_t step, double* lr_scale) {
  return guarded([&] {
    enum Kind { cosine, linear, wsd, constant };
    JsonOptions json("schedule", schedule);
    const std::size_t kind =
        json.take_choice("schedule", std::array{"cosine", "linear", "wsd", "constant"});
    WsdSchedule s;
    Fields fields = {{"warmup_steps", &s.warmup_steps}};
    if (kind != constant)
      fields.append({{"total_steps", &s.total_steps}, {"final_scale", &s.final_scale}});
    if (kind == wsd) fields.append({{"decay_steps", &s.decay_steps}});
    json.read("schedule", fields);
    double& result = required(lr_scale, "lr_scale");
    if (kind == cosine) result = CosineSchedule{s.warmup_steps, s.total_steps, s.final_scale}(step);
    if (kind == linear) result = LinearSchedule{s.warmup_steps, s.total_steps, s.final_scale}(step);
    if (kind == wsd) result = s(step);
    if (kind == constant) result = ConstantSchedule{s.warmup_steps}(step);
  });
}

spanstep_status spanstep_loss_scale(const char* options, int32_t applied, double* scale,
                                    int64_t* good_steps) {
  return guarded([&] {
    LossScaler scaler = {.scale = required(scale, "scale"),
                         .good_steps = required(good_steps, "good_steps")};
    JsonOptions("loss scaler", options).read("loss scaler", fields_of(scaler));
    scaler.update(applied != 0);
    *scale = scaler.scale;
    *good_steps = scaler.good_steps;
  });
}
