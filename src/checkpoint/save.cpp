#include "checkpoint/save.h"

#include "base/crc32.h"
#include "engine/rule_json.h"

namespace spanstep::internal::checkpoint {

Saver::Saver(const Catalog& catalog) : stream_(catalog) {
  Json::Array groups;
  for (std::size_t id = 0; id < catalog.group_count(); ++id) {
    groups.push_back(rule_json(catalog.group(id).rule, catalog.group(id).precision));
  }
  Json::Object params;
  for (std::size_t id = 0; id < catalog.param_count(); ++id) {
    const ParamInfo param = catalog.param(id);
    params[param.name] = {static_cast<std::int64_t>(param.group)};
    for_each_tensor(catalog, id, [&](std::size_t, const StateSpec& spec, const View& view) {
      add(param.name, kStoredTypes[static_cast<int>(view.dtype)], view, {id, spec, view.dtype});
    });
    add(param.name, "I64", {}, {.spec = {kStep}, .step = param.step});
  }
  header_.metadata = {{kVersionKey, text(kVersion)},
                      {kGroupsKey, Json{std::move(groups)}.dump()},
                      {kParamsKey, Json{std::move(params)}.dump()},
                      {kOptionsKey, to_json(stored_fields(bindable(catalog.options()))).dump()}};
  // Any checksum holds the place of the real one, as all have one length.
  header_.metadata[kChecksumKey] = Checksum(header_).digits();
  data_bytes_ = arrange(header_);
  header_.data_start = std::ssize(encode(header_));
}

void Saver::add(const std::string& param, std::string_view dtype, const View& view,
                const Content& content) {
  const std::string name = param + '.' + std::string(content.spec.name);
  header_.tensors[name] = {std::string(dtype),
                           {view.shape.begin(), view.shape.begin() + view.rank}};
  contents_[name] = content;
}

void Saver::write(Sink* sink) {
  Checksum checksum(header_);
  for (const auto& [name, content] : contents_) {
    const std::int64_t start = header_.data_start + header_.tensors.at(name).begin;
    std::uint32_t crc = 0;
    const auto put = [&](std::int64_t offset, std::span<const std::byte> part) {
      if (sink == nullptr) return;
      crc = crc32(part, crc);
      sink->write(start + offset, part);
    };
    if (content.spec.name == kStep) {
      put(0, std::as_bytes(std::span(&content.step, 1)));
    } else {
      stream_.move(content.param, content.spec, content.dtype, Direction::from_view, put);
    }
    checksum.add(name, crc);
  }
  if (sink == nullptr) return;
  header_.metadata[kChecksumKey] = checksum.digits();
  const std::string front = encode(header_);
  sink->write(0, std::as_bytes(std::span(front)));
  sink->commit();
}

}  // namespace spanstep::internal::checkpoint
