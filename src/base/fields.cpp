#include "base/fields.h"

#include <cmath>
#include <cstring>

#include "base/fail.h"

namespace spanstep::internal {
namespace {

std::string range_text(const Range& range, bool real) {
  if (range.high == Range{}.high) {
    return text(range.open_low ? "above " : "at least ", number_text(range.low),
                real ? " and finite in float32" : "");
  }
  return text("in ", range.open_low ? '(' : '[', number_text(range.low), ", ",
              number_text(range.high), range.open_high ? ')' : ']');
}

struct Checker {
  std::string_view owner;
  const Field& field;

  template <class Number>
  void operator()(Number* number) const {
    const auto value = static_cast<double>(*number);
    const Range& range = field.range;
    // An ordered comparison with a NaN would trap, in a host that asks for that.
    if (!std::isnan(value) && (range.open_low ? value > range.low : value >= range.low) &&
        (range.open_high ? value < range.high : value <= range.high)) {
      return;
    }
    fail(owner, ": ", field.name, " is ", number_text(*number), ", but must be ",
         range_text(range, std::is_floating_point_v<Number>));
  }
  void operator()(bool* /*flag*/) const {}
  template <class Value>
  void operator()(std::optional<Value>* maybe) const {
    if (*maybe) (*this)(&**maybe);
  }
  template <std::size_t kCount>
  void operator()(std::array<double, kCount>* numbers) const {
    for (double& number : *numbers) (*this)(&number);
  }
  void operator()(const PresetOrList& either) const {
    auto& steps = *either.list;
    if (!steps) return (*this)(either.preset);
    if (steps->empty()) fail(owner, ": ", field.name, " is an empty list, but needs a step");
    for (auto& step : *steps) (*this)(&step);
  }
  void operator()(const Choice& choice) const {
    if (static_cast<std::size_t>(choice.get()) >= choice.names.size() ||
        choice.names[choice.get()] == nullptr) {
      fail_choice(owner, field.name, number_text(choice.get()), choice.names);
    }
  }
};

}  // namespace

int Choice::get() const {
  int index = 0;
  std::memcpy(&index, value, sizeof index);
  return index;
}

void Choice::set(int index) const { std::memcpy(value, &index, sizeof index); }

void check(std::string_view owner, const Fields& fields) {
  for (const Field& field : fields) std::visit(Checker{owner, field}, field.target);
}

void fail_choice(std::string_view owner, std::string_view field, std::string_view given,
                 std::span<const char* const> names) {
  std::string choices;
  for (const char* name : names) {
    if (name != nullptr) choices += text(choices.empty() ? "" : ", ", name);
  }
  fail(owner, ": ", field, " is ", given, ", but must be one of: ", choices);
}

}  // namespace spanstep::internal
