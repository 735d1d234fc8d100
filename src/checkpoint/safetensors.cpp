#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/json.h"
#include "base/memory.h"

namespace spanstep::internal::safetensors {
namespace {

/// 0 for a type that is not known here. Its tensors can still be skipped.
std::int64_t element_bytes(std::string_view dtype) {
  if (dtype == "F64" || dtype == "I64" || dtype == "U64") return 8;
  if (dtype == "F32" || dtype == "I32" || dtype == "U32") return 4;
  if (dtype == "BF16" || dtype == "F16") return 2;
  return dtype == "I8" ? 1 : 0;
}

/// -1 on overflow.
std::int64_t bytes_of(const Entry& entry) {
  std::int64_t bytes = element_bytes(entry.dtype);
  for (const std::int64_t side : entry.shape) {
    if (__builtin_mul_overflow(bytes, side, &bytes)) return -1;
  }
  return bytes;
}

std::optional<std::vector<std::int64_t>> counts_in(const Json* json) {
  const auto* array = json == nullptr ? nullptr : json->as<Json::Array>();
  if (array == nullptr) return {};
  std::vector<std::int64_t> counts;
  for (const Json& element : *array) {
    if (counts.emplace_back(element.integer().value_or(-1)) < 0) return {};
  }
  return counts;
}

Entry read_entry(const Source& source, const std::string& name, const Json& json) {
  const Json* dtype = json.find("dtype");
  const auto shape = counts_in(json.find("shape"));
  const auto offsets = counts_in(json.find("data_offsets"));
  if (dtype == nullptr || dtype->as<std::string>() == nullptr || !shape || !offsets ||
      offsets->size() != 2 || offsets->front() > offsets->back()) {
    fail_corrupt(source, "the entry of ", Json{name}.shown(), " is malformed: ", json.shown());
  }
  Entry entry = {*dtype->as<std::string>(), *shape, offsets->front(), offsets->back()};
  if (element_bytes(entry.dtype) > 0 && bytes_of(entry) != entry.end - entry.begin) {
    fail_corrupt(source, "the shape of ", Json{name}.shown(), " does not fit its ",
                 entry.end - entry.begin, " bytes");
  }
  return entry;
}

void check_coverage(const Source& source, const Header& header) {
  std::vector<std::array<std::int64_t, 2>> ranges;
  for (const auto& [name, entry] : header.tensors) ranges.push_back({entry.begin, entry.end});
  std::ranges::sort(ranges);
  std::int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != covered)
      fail_corrupt(source, "tensors overlap or leave a gap at offset ", covered);
    covered = end;
  }
  const std::int64_t present = source.size() - header.data_start;
  if (present != covered) {
    fail_corrupt(source, present < covered ? "it is cut short" : "it is too long", ", with ",
                 present, " bytes of data for ", covered);
  }
}

}  // namespace

Header read_header(const Source& source) {
  std::uint64_t length = 0;
  if (source.size() < 8) fail_corrupt(source, "it is cut short, at ", source.size(), " bytes");
  source.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) {
    fail_corrupt(source, "it is not safetensors, or its header is over the limit of ",
                 kMaxHeaderBytes, " bytes");
  }
  Header header;
  header.data_start = 8 + static_cast<std::int64_t>(length);
  if (header.data_start > source.size()) fail_corrupt(source, "it is cut short, within its header");
  std::string json(length, ' ');
  source.read(8, std::as_writable_bytes(std::span(json)));

  const Json root = parse_json(json, source.name(), ErrorCode::corrupt);
  if (root.as<Json::Object>() == nullptr) fail_corrupt(source, "its header is not a JSON object");
  for (const auto& [name, member] : *root.as<Json::Object>()) {
    if (name != kMetadata) {
      header.tensors.emplace(name, read_entry(source, name, member));
    } else if (const auto* metadata = member.as<Json::Object>()) {
      for (const auto& [key, value] : *metadata) {
        header.metadata[key] =
            value.as<std::string>() != nullptr ? *value.as<std::string>() : value.dump();
      }
    }
  }
  check_coverage(source, header);
  return header;
}

std::int64_t arrange(Header& header) {
  std::int64_t next = 0;
  for (const std::int64_t width : {8, 4, 2, 1}) {
    for (auto& [name, entry] : header.tensors) {
      if (element_bytes(entry.dtype) != width) continue;
      entry.begin = next;
      entry.end = next += bytes_of(entry);
    }
  }
  return next;
}

std::string encode(const Header& header) {
  Json::Object root;
  Json::Object metadata;
  for (const auto& [key, value] : header.metadata) metadata[key] = {value};
  root.emplace(kMetadata, Json{metadata});
  for (const auto& [name, entry] : header.tensors) {
    Json::Array shape;
    for (const std::int64_t side : entry.shape) shape.push_back({side});
    root[name] = {Json::Object{{"dtype", {entry.dtype}},
                               {"shape", {shape}},
                               {"data_offsets", {Json::Array{{entry.begin}, {entry.end}}}}}};
  }
  std::string bytes = std::string(8, '\0') + Json{std::move(root)}.dump();
  bytes.resize(round_up(std::ssize(bytes), 8), ' ');
  const std::int64_t length = std::ssize(bytes) - 8;
  if (length > kMaxHeaderBytes) {
    fail("the checkpoint's header would have ", length, " bytes; the limit is ", kMaxHeaderBytes);
  }
  std::memcpy(bytes.data(), &length, 8);
  return bytes;
}

}  // namespace spanstep::internal::safetensors
