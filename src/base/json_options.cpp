#include "base/json_options.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace spanstep::internal {
namespace {

std::size_t index_in(std::span<const char* const> names, const Json& value, std::string_view owner,
                     std::string_view field) {
  const auto* given = value.as<std::string>();
  for (std::size_t index = 0; given != nullptr && index < names.size(); ++index) {
    if (names[index] != nullptr && *given == names[index]) return index;
  }
  fail_choice(owner, field, value.shown(), names);
}

template <std::size_t kCount>
std::optional<std::array<double, kCount>> numbers_in(const Json& value) {
  const auto* array = value.as<Json::Array>();
  if (array == nullptr || array->size() != kCount) return {};
  std::array<double, kCount> numbers = {};
  for (std::size_t i = 0; i < kCount; ++i) {
    const std::optional<double> number = (*array)[i].number();
    if (!number) return {};
    numbers[i] = *number;
  }
  return numbers;
}

struct Reader {
  std::string_view owner;
  std::string_view name;
  const Json& value;
  std::string_view or_else = {};

  /// The contents of an optional or a pointer, which must have some.
  template <class Maybe>
  [[nodiscard]] auto expect(const Maybe& maybe, std::string_view kind) const {
    if (!maybe) fail(owner, ": ", name, " is ", value.shown(), ", but must be ", kind, or_else);
    return *maybe;
  }

  template <std::integral Integer>
  void operator()(Integer* target) const {
    std::optional<Integer> fitting;
    const auto consider = [&](const auto& whole) {
      if (whole && std::in_range<Integer>(*whole)) fitting = static_cast<Integer>(*whole);
    };
    consider(value.integer());
    consider(value.as<std::uint64_t>());
    *target =
        expect(fitting, text("a whole number that fits ",
                             std::is_signed_v<Integer> ? "int" : "uint", 8 * sizeof(Integer)));
  }
  void operator()(bool* target) const { *target = expect(value.as<bool>(), "true or false"); }
  void operator()(double* target) const { *target = expect(value.number(), "a number"); }
  template <class Value>
  void operator()(std::optional<Value>* target) const {
    target->reset();
    if (value.as<std::nullptr_t>() == nullptr)
      Reader{owner, name, value, " or null"}(&target->emplace());
  }
  void operator()(std::array<double, 2>* target) const {
    *target = expect(numbers_in<2>(value), "an array of two numbers");
  }
  void operator()(const Choice& choice) const {
    choice.set(static_cast<int>(index_in(choice.names, value, owner, name)));
  }
  void operator()(const PresetOrList& target) const {
    const auto* array = value.as<Json::Array>();
    target.preset.set(0);
    target.list->reset();
    if (array == nullptr) return (*this)(target.preset);
    auto& steps = target.list->emplace();
    for (const Json& step : *array)
      steps.push_back(expect(numbers_in<3>(step), "a list of [a, b, c]"));
  }
};

struct Writer {
  template <class T>
  Json operator()(const T* value) const {
    return {*value};
  }
  Json operator()(const int* value) const { return {std::int64_t{*value}}; }
  template <class Value>
  Json operator()(const std::optional<Value>* value) const {
    return *value ? Json{**value} : Json();
  }
  Json operator()(const Choice& choice) const { return {std::string(choice.names[choice.get()])}; }
  template <std::size_t kCount>
  Json operator()(const std::array<double, kCount>* numbers) const {
    Json::Array array;
    for (const double number : *numbers) array.push_back({number});
    return {array};
  }
  Json operator()(const PresetOrList& either) const {
    if (!*either.list) return (*this)(either.preset);
    Json::Array array;
    for (const auto& step : **either.list) array.push_back((*this)(&step));
    return {array};
  }
};

Json parse_options(std::string_view owner, std::string_view source) {
  if (source.find_first_not_of(" \t\r\n") == std::string_view::npos) return {Json::Object()};
  if (source.size() > kMaxOptionsBytes) {
    fail(owner, ": the options have ", source.size(), " bytes; the limit is ", kMaxOptionsBytes);
  }
  return parse_json(source, owner, ErrorCode::invalid_argument);
}

}  // namespace

JsonOptions::JsonOptions(std::string_view owner, const char* json)
    : JsonOptions(owner, parse_options(owner, json == nullptr ? "" : json)) {}

JsonOptions::JsonOptions(std::string_view owner, const Json& json) : owner_(owner) {
  const auto* object = json.as<Json::Object>();
  if (object == nullptr) fail(owner, ": the options are ", json.shown(), ", not a JSON object");
  members_ = *object;
}

std::optional<Json> JsonOptions::take(std::string_view name) {
  const auto member = members_.find(name);
  if (member == members_.end()) return {};
  return std::move(members_.extract(member).mapped());
}

std::size_t JsonOptions::take_choice(std::string_view name, std::span<const char* const> names) {
  const std::optional<Json> value = take(name);
  if (!value) fail_choice(owner_, name, "missing", names);
  return index_in(names, *value, owner_, name);
}

void JsonOptions::read(std::string_view owner, const Fields& fields) const {
  for (const auto& member : members_) {
    const Field* field = std::find_if(fields.begin(), fields.end(),
                                      [&](const Field& f) { return f.name == member.first; });
    if (field == fields.end()) {
      std::string known;
      for (const Field& f : fields) known += text(known.empty() ? "" : ", ", f.name);
      fail(owner, ": unknown option ", Json{member.first}.shown(), "; the options are: ", known);
    }
    std::visit(Reader{owner, field->name, member.second}, field->target);
  }
}

Json to_json(const Fields& fields) {
  Json::Object object;
  for (const Field& field : fields) object.emplace(field.name, std::visit(Writer{}, field.target));
  return {object};
}

}  // namespace spanstep::internal
