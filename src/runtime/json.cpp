#include "runtime/json.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "runtime/fail.h"

namespace spanstep {
namespace {

using Json = nlohmann::json;

/// A value as a message shows it: on one line, and short.
std::string shown(const Json& value) {
  constexpr std::size_t kLongest = 60;
  const std::string dump = value.dump(-1, ' ', true);
  return dump.size() <= kLongest ? dump : dump.substr(0, kLongest) + "...";
}

std::size_t index_in(std::span<const char* const> names, const Json& value, std::string_view owner,
                     std::string_view field) {
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (value.is_string() && value.get_ref<const std::string&>() == names[index]) return index;
  }
  fail_choice(owner, field, shown(value), names);
}

struct Reader {
  std::string_view owner;
  std::string_view name;
  const Json& value;

  void expect(bool holds, std::string_view kind) const {
    if (!holds) fail(owner, ": ", name, " is ", shown(value), ", but must be ", kind);
  }

  template <std::integral Integer>
  void operator()(Integer* target) const {
    // Writers that have one number type give 5.0 for 5.
    const bool whole = value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
    expect(whole, "a whole number");
    const bool fits = value.is_number_unsigned()
                          ? std::in_range<Integer>(value.get<std::uint64_t>())
                          : std::abs(value.get<double>()) < 0x1p63 &&
                                std::in_range<Integer>(value.get<std::int64_t>());
    expect(fits, text("from ", std::numeric_limits<Integer>::min(), " to ",
                      std::numeric_limits<Integer>::max()));
    *target = value.get<Integer>();
  }
  void operator()(bool* target) const {
    expect(value.is_boolean(), "true or false");
    *target = value.get<bool>();
  }
  void operator()(double* target) const {
    expect(value.is_number(), "a number");
    *target = value.get<double>();
  }
  void operator()(std::optional<double>* target) const {
    expect(value.is_number() || value.is_null(), "a number or null");
    *target = value.is_null() ? std::nullopt : std::optional(value.get<double>());
  }
  void operator()(std::array<double, 2>* target) const {
    expect(value.is_array() && value.size() == 2 && value[0].is_number() && value[1].is_number(),
           "an array of two numbers");
    *target = {value[0].get<double>(), value[1].get<double>()};
  }
  void operator()(const Choice& choice) const {
    choice.set(static_cast<int>(index_in(choice.names, value, owner, name)));
  }
};

struct Writer {
  template <class T>
  Json operator()(T* value) const {
    return *value;
  }
  Json operator()(std::optional<double>* value) const { return *value ? Json(**value) : Json(); }
  Json operator()(const Choice& choice) const { return choice.names[choice.get()]; }
};

Json parse_object(std::string_view owner, std::string_view source) {
  if (source.find_first_not_of(" \t\r\n") == std::string_view::npos) return Json::object();
  if (source.size() > kMaxOptionsBytes) {
    fail(owner, ": the options have ", source.size(), " bytes; the limit is ", kMaxOptionsBytes);
  }
  std::set<std::string> names;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > kMaxJsonDepth) fail(owner, ": the options nest deeper than ", kMaxJsonDepth);
    if (depth == 1 && event == Json::parse_event_t::key &&
        !names.insert(parsed.get<std::string>()).second) {
      fail(owner, ": the option ", shown(parsed), " is given twice");
    }
    return true;
  };
  try {
    Json object = Json::parse(source, watch);
    if (!object.is_object())
      fail(owner, ": the options are ", shown(object), ", not a JSON object");
    return object;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.kind.number] the cause"
    fail(owner, ": the options are not valid JSON:", what.substr(what.find(']') + 1, 200));
  }
}

}  // namespace

struct JsonOptions::Members {
  Json object;
};

JsonOptions::JsonOptions(std::string_view owner, const char* json)
    : owner_(owner), members_(new Members{parse_object(owner, json == nullptr ? "" : json)}) {}

JsonOptions::~JsonOptions() = default;

std::size_t JsonOptions::take_choice(std::string_view name, std::span<const char* const> names,
                                     std::optional<std::size_t> fallback) {
  const auto member = members_->object.find(std::string(name));
  if (member == members_->object.end()) {
    if (!fallback) fail_choice(owner_, name, "missing", names);
    return *fallback;
  }
  const std::size_t index = index_in(names, *member, owner_, name);
  members_->object.erase(member);
  return index;
}

void JsonOptions::read(std::string_view owner, const Fields& fields) const {
  for (const auto& member : members_->object.items()) {
    const Field* field = std::find_if(fields.begin(), fields.end(),
                                      [&](const Field& f) { return f.name == member.key(); });
    if (field == fields.end()) {
      std::string known;
      for (const Field& f : fields) known += text(known.empty() ? "" : ", ", f.name);
      fail(owner, ": unknown option ", shown(member.key()), "; the options are: ", known);
    }
    std::visit(Reader{owner, field->name, member.value()}, field->target);
  }
}

std::string to_json(const Fields& fields) {
  Json object = Json::object();
  for (const Field& field : fields) {
    object[std::string(field.name)] = std::visit(Writer{}, field.target);
  }
  return object.dump();
}

}  // namespace spanstep
