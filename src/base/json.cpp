#include "base/json.h"

#include <cfenv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"

namespace spanstep::internal {
namespace {

/// Builds the tree from the parser's events.
class Builder {
 public:
  Builder(std::string_view what, ErrorCode code) : what_(what), code_(code) {}

  bool null() { return put({}); }
  bool boolean(bool value) { return put({value}); }
  bool number_integer(std::int64_t value) { return put({value}); }
  bool number_unsigned(std::uint64_t value) { return put({value}); }
  bool number_float(double value, const std::string& /*source*/) { return put({value}); }
  bool string(std::string& value) { return put({std::move(value)}); }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open({Json::Object()}); }
  bool start_array(std::size_t /*size*/) { return open({Json::Array()}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    const auto [member, added] = std::get<Json::Object>(open_.back()->value).try_emplace(name);
    if (!added) fail_as(code_, what_, ": ", Json{name}.shown(), " is given twice");
    next_ = &member->second;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const std::exception& error) const {
    // After "[json.exception.kind.number] ", and before the offending bytes, which may be any.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find(']') + 1);
    cause = cause.substr(0, std::min<std::size_t>(cause.find("; last read"), 200));
    fail_as(code_, what_, ": not valid JSON at byte ", position, ':', cause);
  }

  Json root;

 private:
  bool put(Json value) {
    if (auto* array = open_.empty() ? nullptr : std::get_if<Json::Array>(&open_.back()->value)) {
      next_ = &array->emplace_back();
    }
    *next_ = std::move(value);
    return true;
  }

  bool open(Json container) {
    if (open_.size() == kMaxJsonDepth)
      fail_as(code_, what_, ": the JSON nests deeper than ", kMaxJsonDepth);
    put(std::move(container));
    open_.push_back(next_);
    return true;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  std::string_view what_;
  ErrorCode code_;
  std::vector<Json*> open_;
  Json* next_ = &root;
};

/// While it exists, the C library rounds to nearest and nothing traps. The parser reads numbers by
/// `strtod`, which follows the caller's mode: on x86 that of the x87, which `FloatMode` leaves
/// alone.
class NearestRounding {
 public:
  NearestRounding() {
    std::feholdexcept(&saved_);
    std::fesetround(FE_TONEAREST);
  }
  NearestRounding(const NearestRounding&) = delete;
  ~NearestRounding() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_ = {};
};

struct Dumper {
  std::string& out;

  void operator()(std::nullptr_t) const { out += "null"; }
  void operator()(bool value) const { out += value ? "true" : "false"; }
  template <class Number>
  void operator()(Number value) const {
    out += number_text(value);
  }
  void operator()(const std::string& value) const {
    out += nlohmann::json(value).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
  void operator()(const Json::Array& array) const {
    out += '[';
    for (const Json& element : array) {
      if (&element != array.data()) out += ',';
      std::visit(*this, element.value);
    }
    out += ']';
  }
  void operator()(const Json::Object& object) const {
    out += '{';
    for (const auto& [name, member] : object) {
      if (&member != &object.begin()->second) out += ',';
      (*this)(name);
      out += ':';
      std::visit(*this, member.value);
    }
    out += '}';
  }
};

}  // namespace

const Json* Json::find(std::string_view name) const {
  const auto* object = as<Object>();
  if (object == nullptr) return nullptr;
  const auto member = object->find(name);
  return member == object->end() ? nullptr : &member->second;
}

std::optional<double> Json::number() const {
  if (const auto* whole = as<std::int64_t>()) return static_cast<double>(*whole);
  if (const auto* whole = as<std::uint64_t>()) return static_cast<double>(*whole);
  if (const auto* real = as<double>()) return *real;
  return {};
}

std::optional<std::int64_t> Json::integer() const {
  if (const auto* whole = as<std::int64_t>()) return *whole;
  if (const auto* whole = as<std::uint64_t>();
      whole != nullptr && std::in_range<std::int64_t>(*whole)) {
    return static_cast<std::int64_t>(*whole);
  }
  if (const auto* real = as<double>();
      real != nullptr && std::trunc(*real) == *real && std::abs(*real) < 0x1p63) {
    return static_cast<std::int64_t>(*real);
  }
  return {};
}

std::string Json::dump() const {
  std::string out;
  std::visit(Dumper{out}, value);
  return out;
}

std::string Json::shown() const {
  std::string all = dump();
  std::size_t end = 100;
  if (all.size() <= end) return all;
  while ((all[end] & 0xC0) == 0x80) --end;  // Not within a UTF-8 character.
  return all.substr(0, end) + "...";
}

Json parse_json(std::string_view source, std::string_view what, ErrorCode code) {
  const NearestRounding rounding;
  Builder builder(what, code);
  nlohmann::json::sax_parse(source, &builder);
  return std::move(builder.root);
}

}  // namespace spanstep::internal
