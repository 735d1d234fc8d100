#include "checkpoint/save.h"

#include "base/crc32.h"
#include "base/names.h"
#include "engine/rule_json.h"

namespace spanstep::internal::checkpoint {

Saver::Saver(const Catalog& catalog, const SaveOptions& options) : stream_(catalog) {
  for (const auto& each : catalog.params) {
    const Parameter& param = *each;
    const auto add_tensor = [&](const std::string& name, const StateSpec& spec, DType dtype) {
      add(name,
          {std::string(kStoredTypes[static_cast<int>(dtype)]),
           stored_axes(param.places.folding(), spec, param.state.tensors()).shape()},
          {&param, spec, dtype});
    };
    for_each_tensor(catalog, param, [&](std::size_t, const StateSpec& spec, const View& view) {
      if (param.state.holds(spec.name))
        add_tensor(param.name + '.' + std::string(spec.name), spec, view.dtype);
    });
    add(param.name + '.' + std::string(kStep), {"I64", {}},
        {.numbers = {static_cast<std::uint64_t>(param.state.steps())}});
    if (const auto& noted = param.state.noted_average();
        noted && (!options.weights || param.state.has_average_in(param.weights()))) {
      add(param.name + '.' + std::string(kAverageInWeights), {"I64", {std::ssize(*noted)}},
          {.numbers = {noted->begin(), noted->end()}});
    }
    if (!options.weights) continue;
    param.places.check_bound();
    add_tensor(param.name, kWeights, param.weights().dtype);
  }
  add_metadata(catalog, options);
  data_bytes_ = arrange(header_);
  header_.data_start = std::ssize(encode(header_));
}

void Saver::add(const std::string& name, const safetensors::Entry& entry, const Content& content) {
  if (name == safetensors::kMetadata || !header_.tensors.emplace(name, entry).second) {
    fail("save: the weights of \"", name,
         "\" cannot be stored, as the file needs that name for something else; rename the "
         "parameter");
  }
  contents_[name] = content;
}

void Saver::add_metadata(const Catalog& catalog, const SaveOptions& options) {
  Json::Array groups;
  for (const Group& group : catalog.groups)
    groups.push_back(rule_json(group.rule, group.precision));
  Json::Object params;
  Json::Object orders;
  Json::Object blocks;
  for (const auto& param : catalog.params) {
    params[param->name] = {static_cast<std::int64_t>(param->group)};
    if (const char* order = order_of(*param)) orders[param->name] = {std::string(order)};
    if (catalog.group_of(*param).precision.state_dtype == DType::i8)
      blocks[param->name] = {blocks_of(*param)};
  }
  Json::Array keys;
  for (const auto& [key, value] : options.metadata) {
    check_text(key, "save: a key of the metadata");
    check_text(value, text("save: the metadata's \"", key, '"'));
    if (key.starts_with(kKeyPrefix))
      fail("save: the metadata's key \"", key, "\" starts with \"", kKeyPrefix,
           "\", as only the library's do");
    header_.metadata[key] = value;
    keys_.push_back(key);
    keys.push_back({key});
  }
  header_.metadata.insert({{kVersionKey, text(kVersion)},
                           {kGroupsKey, Json{std::move(groups)}.dump()},
                           {kParamsKey, Json{std::move(params)}.dump()},
                           {kOptionsKey, to_json(stored_fields(bindable(catalog.options))).dump()},
                           {kContentsKey, Json{Json::Object{{"weights", {options.weights}},
                                                            {"metadata", {keys}},
                                                            {"axes", {orders}},
                                                            {"blocks", {blocks}}}}
                                              .dump()},
                           {kChecksumKey, "00000000"}});
}

void Saver::write(Sink* sink) {
  for (auto& named : contents_) {
    Content& content = named.second;
    const std::int64_t start = header_.data_start + header_.tensors.at(named.first).begin;
    const auto put = [&](std::int64_t offset, std::span<const std::byte> part) {
      if (sink == nullptr) return;
      content.crc = crc32(part, content.crc);
      sink->write(start + offset, part);
    };
    if (!content.numbers.empty()) {
      put(0, std::as_bytes(std::span(content.numbers)));
    } else {
      stream_.move(*content.param, content.spec, content.dtype, Direction::from_view, put);
    }
  }
  if (sink == nullptr) return;
  header_.metadata[kChecksumKey] = checksum(
      kVersion, header_, keys_, [&](const std::string& name) { return contents_.at(name).crc; });
  const std::string front = encode(header_);
  sink->write(0, std::as_bytes(std::span(front)));
  sink->commit();
}

}  // namespace spanstep::internal::checkpoint
