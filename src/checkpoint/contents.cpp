#include "checkpoint/contents.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/crc32.h"
#include "engine/rule_json.h"
#include "exec/views.h"

namespace spanstep::internal::checkpoint {
namespace {

using safetensors::Entry;
using safetensors::fail_corrupt;

/// Writers store a step count as one number of whatever type is at hand.
std::optional<std::int64_t> step_in(const Entry& entry, const std::byte* bytes) {
  const auto as = [&]<class T>(T value) {
    std::memcpy(&value, bytes, sizeof value);
    return value;
  };
  if (std::ranges::count(entry.shape, 1) != std::ssize(entry.shape)) return {};
  Json number;
  if (const std::optional<DType> dtype = state_type(entry))
    number = {double{read_element(bytes, *dtype)}};
  if (entry.dtype == "F64") number = {as(0.0)};
  if (entry.dtype == "I64" || entry.dtype == "U64") number = {as(std::int64_t{})};
  if (entry.dtype == "I32" || entry.dtype == "U32") number = {std::int64_t{as(std::int32_t{})}};
  const std::int64_t step = number.integer().value_or(-1);
  return step >= 0 && step < std::int64_t{1} << 62 ? std::optional(step) : std::nullopt;
}

void inspect(StoredTensor& tensor, DType dtype, std::span<const std::byte> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
    const float value = read_element(&bytes[at], dtype);
    tensor.is_finite &= std::isfinite(value);
    tensor.has_negative |= value < 0;
    tensor.has_zero |= value == 0;
  }
}

}  // namespace

std::optional<DType> state_type(const Entry& entry) {
  const auto* type = std::ranges::find(kStoredTypes, entry.dtype);
  return type == kStoredTypes.end() ? std::nullopt
                                    : std::optional(DType(type - kStoredTypes.begin()));
}

Contents::Contents(const Source& source, std::span<std::byte> buffer)
    : header(safetensors::read_header(source)), source_(source), buffer_(buffer) {
  check_version();
  std::optional<Checksum> checksum;
  if (is_native()) checksum.emplace(header);
  for (const auto& [name, entry] : header.tensors) {
    const std::size_t dot = name.rfind('.');
    const std::string_view label =
        dot == std::string::npos ? "" : std::string_view(name).substr(dot + 1);
    StoredParam& param = params[name.substr(0, dot)];
    StoredTensor& tensor = param.tensors[label] = {&entry};
    const std::optional<DType> dtype = state_type(entry);
    for (std::int64_t at = entry.begin; at < entry.end;) {
      const auto part = buffer.first(std::min(std::ssize(buffer), entry.end - at));
      source.read(header.data_start + at, part);
      at += std::ssize(part);
      if (label == kStep) param.step = step_in(entry, part.data());
      tensor.crc = crc32(part, tensor.crc);
      if (!checksum && dtype) inspect(tensor, *dtype, part);
    }
    if (checksum) checksum->add(name, tensor.crc);
  }
  if (!checksum) return;
  if (checksum->digits() != header.metadata.at(kChecksumKey)) {
    fail_corrupt(source, "it is corrupt: its contents do not match its checksum");
  }
  read_metadata();
}

bool Contents::is_zero_beside(const StoredTensor& square, const StoredTensor& moment) const {
  constexpr double kUsualEps = 1e-8;
  const std::int64_t half = std::ssize(buffer_) / 2;
  const std::int64_t count =
      (square.entry->end - square.entry->begin) / size_of(*state_type(*square.entry));
  for (std::int64_t first = 0; square.has_zero && first < count; first += half / 8) {
    const std::int64_t length = std::min(half / 8, count - first);
    const auto values_of = [&](const Entry& entry, std::byte* room) {
      const DType dtype = *state_type(entry);
      source_.read(header.data_start + entry.begin + first * size_of(dtype),
                   std::span(room, length * size_of(dtype)));
      return [=](std::int64_t i) { return read_element(room + i * size_of(dtype), dtype); };
    };
    const auto squares = values_of(*square.entry, buffer_.data());
    const auto moments = values_of(*moment.entry, buffer_.data() + half);
    for (std::int64_t i = 0; i < length; ++i) {
      if (squares(i) == 0 && std::abs(moments(i)) > kUsualEps) return true;
    }
  }
  return false;
}

void Contents::check_version() const {
  const auto ours = header.metadata.lower_bound("spanstep.");
  if (ours == header.metadata.end() || !ours->first.starts_with("spanstep.")) return;
  if (is_native() && header.metadata.at(kVersionKey) != text(kVersion)) {
    fail_as(ErrorCode::unsupported, source_.name(), ": its format version is ",
            Json{header.metadata.at(kVersionKey)}.shown(), ", but spanstep ", version(),
            " reads up to ", kVersion, "; it needs a newer release");
  }
  for (const char* key : {kVersionKey, kGroupsKey, kParamsKey, kOptionsKey, kChecksumKey}) {
    if (!header.metadata.contains(key)) fail_corrupt(source_, "its metadata lacks ", key);
  }
}

void Contents::read_metadata() {
  const auto parse = [&](const char* key) {
    return parse_json(header.metadata.at(key), source_.name(), ErrorCode::corrupt);
  };
  const Json list = parse(kGroupsKey);
  const Json members = parse(kParamsKey);
  const Json settings = parse(kOptionsKey);
  if (list.as<Json::Array>() == nullptr) fail_corrupt(source_, kGroupsKey, " is not a list");
  try {
    for (const Json& group : *list.as<Json::Array>()) {
      Precision precision;
      groups.push_back(parse_rule({"group", group}, precision));
    }
    JsonOptions("optimizer", settings).read("optimizer", stored_fields(options));
    check("optimizer", stored_fields(options));
  } catch (const Error& error) {
    // The checksum holds, so this is what some release meant to write.
    fail_as(ErrorCode::unsupported, source_.name(),
            ": it may need a newer release: ", error.what());
  }
  for (auto& [name, param] : params) {
    const Json* index = members.find(name);
    param.group = index == nullptr ? groups.size() : index->integer().value_or(-1);
    if (param.group >= groups.size()) fail_corrupt(source_, Json{name}.shown(), " has no group");
  }
}

}  // namespace spanstep::internal::checkpoint
