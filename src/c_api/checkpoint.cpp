#include "base/json_options.h"
#include "c_api/optimizer.h"
#include "engine/options.h"
#include "engine/rule_json.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

namespace {

LoadOptions parse_load_options(const char* json) {
  LoadOptions options;
  JsonOptions("load", json).read("load", fields_of(options));
  return options;
}

SaveOptions parse_save_options(const char* json) {
  SaveOptions options;
  JsonOptions given("save", json);
  if (const std::optional<Json> metadata = given.take("metadata")) {
    if (metadata->as<Json::Object>() == nullptr)
      fail("save: metadata is ", metadata->shown(), ", but must be an object");
    for (const auto& [key, value] : *metadata->as<Json::Object>()) {
      if (value.as<std::string>() == nullptr)
        fail("save: the metadata's \"", key, "\" is ", value.shown(), ", but must be a string");
      options.metadata[key] = *value.as<std::string>();
    }
  }
  given.read("save", fields_of(options));
  return options;
}

}  // namespace

spanstep_status spanstep_optimizer_save(const spanstep_optimizer* optimizer, const char* path) {
  return spanstep_optimizer_save_with(optimizer, path, nullptr);
}

spanstep_status spanstep_optimizer_save_with(const spanstep_optimizer* optimizer, const char* path,
                                             const char* options) {
  return with(optimizer, [&](const Optimizer& o) {
    const auto [target, parsed] =
        arguments(o, [&] { return std::pair(path_from(path), parse_save_options(options)); });
    o.save(target, parsed);
  });
}

spanstep_status spanstep_optimizer_load(spanstep_optimizer* optimizer, const char* path) {
  return spanstep_optimizer_load_with(optimizer, path, nullptr);
}

spanstep_status spanstep_optimizer_checkpoint_bytes(const spanstep_optimizer* optimizer,
                                                    int64_t* bytes) {
  return spanstep_optimizer_checkpoint_bytes_with(optimizer, nullptr, bytes);
}

spanstep_status spanstep_optimizer_checkpoint_bytes_with(const spanstep_optimizer* optimizer,
                                                         const char* options, int64_t* bytes) {
  return with(optimizer, [&](const Optimizer& o) {
    required(bytes, "bytes") =
        static_cast<int64_t>(o.checkpoint_bytes(parse_save_options(options)));
  });
}

spanstep_status spanstep_optimizer_save_memory(const spanstep_optimizer* optimizer, void* memory,
                                               int64_t bytes) {
  return spanstep_optimizer_save_memory_with(optimizer, memory, bytes, nullptr);
}

spanstep_status spanstep_optimizer_save_memory_with(const spanstep_optimizer* optimizer,
                                                    void* memory, int64_t bytes,
                                                    const char* options) {
  return with(optimizer, [&](const Optimizer& o) {
    const auto [target, parsed] = arguments(o, [&] {
      return std::pair(bytes_of(memory, bytes, "memory"), parse_save_options(options));
    });
    o.save(target, parsed);
  });
}

spanstep_status spanstep_optimizer_load_with(spanstep_optimizer* optimizer, const char* path,
                                             const char* options) {
  return with(optimizer, [&](Optimizer& o) {
    const auto [source, parsed] =
        arguments(o, [&] { return std::pair(path_from(path), parse_load_options(options)); });
    optimizer->load_report = o.load(source, parsed);
  });
}

spanstep_status spanstep_optimizer_load_memory(spanstep_optimizer* optimizer, const void* memory,
                                               int64_t bytes, const char* options) {
  return with(optimizer, [&](Optimizer& o) {
    const auto [source, parsed] = arguments(o, [&] {
      return std::pair(bytes_of(const_cast<void*>(memory), bytes, "memory"),
                       parse_load_options(options));
    });
    optimizer->load_report = o.load(source, parsed);
  });
}

spanstep_status spanstep_optimizer_load_report(spanstep_optimizer* optimizer, const char** report) {
  return with(optimizer, [&](const Optimizer& /*unused*/) {
    optimizer->text = report_json(optimizer->load_report).dump();
    required(report, "report") = optimizer->text.c_str();
  });
}
