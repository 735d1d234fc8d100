// The calls that give an optimizer the caller's views and arrays.

#include "base/json_options.h"
#include "c_api/optimizer.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

namespace {

Array array_from(const spanstep_array* array, std::string_view name) {
  const spanstep_array& given = required(array, name);
  if (given.rank < 0 || given.rank > kMaxRank)
    fail(name, ": rank is ", given.rank, ", but must be 0 to ", kMaxRank);
  if (given.rank > 0 && given.shape == nullptr) fail(name, ": shape is a null pointer");
  const auto rank = static_cast<std::size_t>(given.rank);
  return {given.data, static_cast<DType>(given.dtype), Array::Sides(given.shape, rank),
          Array::Sides(given.strides, given.strides == nullptr ? 0 : rank)};
}

Array optional_array(const spanstep_array* array, std::string_view name) {
  return array == nullptr ? Array() : array_from(array, name);
}

Axes parse_axes(const char* json) {
  JsonOptions options("axes", json);
  Axes axes;
  for (const auto& [name, list] :
       {std::pair("fan_out", &axes.fan_out), std::pair("stack", &axes.stack)}) {
    const std::optional<Json> given = options.take(name);
    if (!given) continue;
    list->clear();
    for (const Json& entry :
         given->as<Json::Array>() != nullptr ? *given->as<Json::Array>() : Json::Array{*given}) {
      const std::int64_t axis = entry.integer().value_or(kMaxRank);
      if (axis < -kMaxRank || axis >= kMaxRank)
        fail("axes: ", name, " is ", given->shown(), ", but must list axes from ", -kMaxRank,
             " to ", kMaxRank - 1);
      list->push_back(static_cast<int>(axis));
    }
  }
  bool taken = false;  // These two only lend their names to the error for any other.
  options.read("axes", {{"fan_out", &taken}, {"stack", &taken}});
  return axes;
}

}  // namespace

spanstep_status spanstep_optimizer_add_array(spanstep_optimizer* optimizer, int64_t group,
                                             const char* name, const spanstep_array* weights,
                                             const char* axes, int64_t* param) {
  return with(optimizer, [&](Optimizer& o) {
    give(o.add_array(GroupId(group), &required(name, "name"), array_from(weights, "weights"),
                     parse_axes(axes)),
         param);
  });
}

spanstep_status spanstep_optimizer_set_grad(spanstep_optimizer* optimizer, int64_t param,
                                            const spanstep_view* grad) {
  return with(optimizer,
              [&](Optimizer& o) { o.set_grad(ParamId(param), optional_view(grad, "grad")); });
}

spanstep_status spanstep_optimizer_set_weights(spanstep_optimizer* optimizer, int64_t param,
                                               const spanstep_view* weights) {
  return with(optimizer,
              [&](Optimizer& o) { o.set_weights(ParamId(param), view_of(weights, "weights")); });
}

spanstep_status spanstep_optimizer_set_output(spanstep_optimizer* optimizer, int64_t param,
                                              const spanstep_view* output) {
  return with(optimizer,
              [&](Optimizer& o) { o.set_output(ParamId(param), optional_view(output, "output")); });
}

spanstep_status spanstep_optimizer_set_grad_array(spanstep_optimizer* optimizer, int64_t param,
                                                  const spanstep_array* grad) {
  return with(optimizer, [&](Optimizer& o) {
    o.set_grad_array(ParamId(param), optional_array(grad, "grad"));
  });
}

spanstep_status spanstep_optimizer_set_weights_array(spanstep_optimizer* optimizer, int64_t param,
                                                     const spanstep_array* weights) {
  return with(optimizer, [&](Optimizer& o) {
    o.set_weights_array(ParamId(param), optional_array(weights, "weights"));
  });
}

spanstep_status spanstep_optimizer_set_output_array(spanstep_optimizer* optimizer, int64_t param,
                                                    const spanstep_array* output) {
  return with(optimizer, [&](Optimizer& o) {
    o.set_output_array(ParamId(param), optional_array(output, "output"));
  });
}

spanstep_status spanstep_optimizer_set_grad_rows(spanstep_optimizer* optimizer, int64_t param,
                                                 const int64_t* rows, const spanstep_view* values) {
  return with(optimizer, [&](Optimizer& o) {
    const View view = view_of(values, "values");
    if (view.shape[0] > 0) required(rows, "rows");
    o.set_grad_rows(ParamId(param), std::span(rows, view.shape[0]), view);
  });
}

spanstep_status spanstep_optimizer_average(spanstep_optimizer* optimizer, int64_t param,
                                           const spanstep_view* out) {
  return with(optimizer, [&](const Optimizer& o) {
    o.average(ParamId(param), arguments(o, [&] { return view_of(out, "out"); }));
  });
}

spanstep_status spanstep_optimizer_average_array(spanstep_optimizer* optimizer, int64_t param,
                                                 const spanstep_array* out) {
  return with(optimizer, [&](const Optimizer& o) {
    o.average_array(ParamId(param), arguments(o, [&] { return array_from(out, "out"); }));
  });
}
