#include "checkpoint/contents.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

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
  if (const std::optional<DType> dtype = state_type(entry)) number = {read_double(bytes, *dtype)};
  if (entry.dtype == "I64" || entry.dtype == "U64") number = {as(std::int64_t{})};
  if (entry.dtype == "I32" || entry.dtype == "U32") number = {std::int64_t{as(std::int32_t{})}};
  const std::int64_t step = number.integer().value_or(-1);
  return step >= 0 && step < std::int64_t{1} << 62 ? std::optional(step) : std::nullopt;
}

void inspect(StoredTensor& tensor, DType dtype, std::span<const std::byte> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
    const double value = read_double(&bytes[at], dtype);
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

const StoredTensor* StoredParam::find(std::string_view label) const {
  const auto tensor = tensors.find(label);
  return tensor == tensors.end() ? nullptr : &tensor->second;
}

const StoredTensor* StoredParam::find(const StateSpec& spec) const {
  const StoredTensor* tensor = find(spec.name);
  return tensor != nullptr || spec.alias.empty() ? tensor : find(spec.alias);
}

bool StoredParam::is_mostly_zeros() const {
  std::int64_t bytes = 0;
  std::int64_t filled = 0;
  for (const auto& [label, tensor] : tensors) {
    bytes += tensor.entry->end - tensor.entry->begin;
    filled += tensor.filled_runs * kZeroRun;
  }
  return filled < bytes / 8;
}

Contents::Contents(const Source& source, std::span<std::byte> buffer,
                   const std::function<bool(std::string_view)>& is_weights)
    : header(safetensors::read_header(source)), source_(source), buffer_(buffer) {
  const Tensors tensors = read_tensors();
  const bool has_weights = is_native() && verify(tensors);
  const Json members = is_native() ? parse(kParamsKey) : Json();
  for (const auto& [name, tensor] : tensors) {
    if (is_native() ? has_weights && members.find(name) != nullptr : is_weights(name)) {
      params[std::string(name)].weights = tensor;
      continue;
    }
    const std::size_t dot = name.rfind('.');
    const std::string_view label = dot == std::string::npos ? "" : name.substr(dot + 1);
    StoredParam& param = params[std::string(name.substr(0, dot))];
    param.tensors[label] = tensor;
    if (label == kStep) param.step = tensor.count;
  }
  if (!is_native()) return;
  read_options();
  const Json contents = header.metadata.contains(kContentsKey) ? parse(kContentsKey) : Json();
  const auto text_in = [&](const char* table, const std::string& name) {
    const Json* entry =
        contents.find(table) == nullptr ? nullptr : contents.find(table)->find(name);
    return entry == nullptr || entry->as<std::string>() == nullptr ? "" : *entry->as<std::string>();
  };
  for (auto& [name, param] : params) {
    param.order = text_in("axes", name);
    param.blocks = text_in("blocks", name);
    const Json* index = members.find(name);
    param.group = index == nullptr ? groups.size() : index->integer().value_or(-1);
    if (param.group >= groups.size()) fail_corrupt(source_, Json{name}.shown(), " has no group");
  }
}

bool Contents::is_native() const {
  const auto ours = header.metadata.lower_bound(kKeyPrefix);
  return ours != header.metadata.end() && ours->first.starts_with(kKeyPrefix);
}

Contents::Tensors Contents::read_tensors() const {
  Tensors tensors;
  for (const auto& [name, entry] : header.tensors) {
    StoredTensor& tensor = tensors[name] = {&entry};
    const std::optional<DType> dtype = state_type(entry);
    for (std::int64_t at = entry.begin; at < entry.end;) {
      const auto part = buffer_.first(std::min<std::int64_t>(std::ssize(buffer_), entry.end - at));
      source_.read(header.data_start + at, part);
      at += std::ssize(part);
      tensor.count = step_in(entry, part.data());
      tensor.crc = crc32(part, tensor.crc);
      for (std::int64_t run = 0; run < std::ssize(part); run += kZeroRun) {
        const std::int64_t length = std::min<std::int64_t>(kZeroRun, std::ssize(part) - run);
        tensor.filled_runs += are_zeros(part.subspan(run, length)) ? 0 : 1;
      }
      if (!is_native() && dtype) inspect(tensor, *dtype, part);
    }
  }
  return tensors;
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
      return [=](std::int64_t i) { return read_double(room + i * size_of(dtype), dtype); };
    };
    const auto squares = values_of(*square.entry, buffer_.data());
    const auto moments = values_of(*moment.entry, buffer_.data() + half);
    for (std::int64_t i = 0; i < length; ++i) {
      if (squares(i) == 0 && std::abs(moments(i)) > kUsualEps) return true;
    }
  }
  return false;
}

bool Contents::overflows(const StoredTensor& tensor, DType target) const {
  // By `DType`: what rounds to infinity.
  constexpr std::array kLimits = {0x1.ffffffp127, 0x1.ffp127, 65520.0,
                                  std::numeric_limits<double>::infinity(), 129.0};
  const Entry& entry = *tensor.entry;
  const DType dtype = *state_type(entry);
  const double limit = kLimits.at(static_cast<std::size_t>(target));
  if (kLimits.at(static_cast<std::size_t>(dtype)) <= limit) return false;
  for (std::int64_t at = entry.begin; at < entry.end; at += std::ssize(buffer_)) {
    const auto part = buffer_.first(std::min<std::int64_t>(std::ssize(buffer_), entry.end - at));
    source_.read(header.data_start + at, part);
    for (std::size_t i = 0; i < part.size(); i += size_of(dtype)) {
      const double value = read_double(&part[i], dtype);
      if (std::isfinite(value) && std::abs(value) >= limit) return true;
    }
  }
  return false;
}

Json Contents::parse(const char* key) const {
  const auto entry = header.metadata.find(key);
  if (entry == header.metadata.end()) fail_corrupt(source_, "its metadata lacks ", key);
  return parse_json(entry->second, source_.name(), ErrorCode::corrupt);
}

bool Contents::verify(const Tensors& tensors) const {
  for (const char* key : {kVersionKey, kChecksumKey}) {
    if (!header.metadata.contains(key)) fail_corrupt(source_, "its metadata lacks ", key);
  }
  const Json contents = header.metadata.contains(kContentsKey) ? parse(kContentsKey) : Json();
  std::vector<std::string> keys;
  if (const Json* list = contents.find("metadata");
      list != nullptr && list->as<Json::Array>() != nullptr) {
    for (const Json& key : *list->as<Json::Array>()) {
      const std::string* name = key.as<std::string>();
      if (name == nullptr || !header.metadata.contains(*name))
        fail_corrupt(source_, "its metadata lacks ", key.shown());
      keys.push_back(*name);
    }
  }

  // The checksum also tells a damaged version from a newer one.
  const std::string& claimed = header.metadata.at(kVersionKey);
  bool is_known = false;
  for (int known = 1; known <= kVersion; ++known) {
    const bool holds = header.metadata.at(kChecksumKey) ==
                       checksum(known, header, keys,
                                [&](const std::string& name) { return tensors.at(name).crc; });
    if (holds && claimed == text(known)) {
      const Json* weights = contents.find("weights");
      return known > 1 && weights != nullptr && weights->dump() == "true";
    }
    is_known |= holds || claimed == text(known);
  }
  if (is_known) fail_corrupt(source_, "it is corrupt: its contents do not match its checksum");
  fail_as(ErrorCode::unsupported, source_.name(), ": its format version is ", Json{claimed}.shown(),
          ", but spanstep ", version(), " reads up to ", kVersion, "; it needs a newer release");
}

void Contents::read_options() {
  const Json list = parse(kGroupsKey);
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
}

}  // namespace spanstep::internal::checkpoint
