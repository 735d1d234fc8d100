// One table of fields per options struct drives its validation and its JSON form.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

namespace spanstep::internal {

/// The values that a number may take. NaN is in no range.
struct Range {
  double low = 0;
  double high = std::numeric_limits<float>::max();
  bool open_low = false;
  bool open_high = false;
};

inline constexpr Range kNonNegative = {};
inline constexpr Range kPositive = {.open_low = true};
inline constexpr Range kUnit = {.high = 1};
inline constexpr Range kBelowOne = {.high = 1, .open_high = true};

constexpr Range between(double low, double high) { return {low, high}; }
constexpr Range at_least(double low) { return {low}; }

/// An enum whose values index `names`. A null name is a value that is not allowed.
struct Choice {
  template <class Enum>
  Choice(Enum* target, std::span<const char* const> choices) : value(target), names(choices) {
    static_assert(std::is_same_v<std::underlying_type_t<Enum>, int>);
  }

  [[nodiscard]] int get() const;
  void set(int index) const;

  void* value;
  std::span<const char* const> names;
};

/// A named preset, or in its place a list of triples.
struct PresetOrList {
  using Triple = std::array<double, 3>;

  Choice preset;
  std::optional<std::vector<Triple>>* list;
};

struct Field {
  std::string_view name;
  std::variant<bool*, int*, std::int64_t*, std::uint64_t*, double*, std::optional<bool>*,
               std::optional<std::int64_t>*, std::optional<double>*, std::array<double, 2>*, Choice,
               PresetOrList>
      target;
  Range range = {};
};

/// A struct's fields, bound to one object. Building and checking a table allocates nothing.
class Fields {
 public:
  Fields(std::initializer_list<Field> fields) { append(fields); }

  Fields& append(std::initializer_list<Field> fields) { return append_all(fields); }

  template <class List>
  Fields& append_all(const List& fields) {
    for (const Field& field : fields) fields_.at(count_++) = field;
    return *this;
  }

  [[nodiscard]] const Field* begin() const { return fields_.data(); }
  [[nodiscard]] const Field* end() const { return fields_.data() + count_; }

 private:
  std::array<Field, 24> fields_;
  std::size_t count_ = 0;
};

/// Throws for the first value out of range, as in "adamw: beta1 is 1, but must be in [0, 1)".
void check(std::string_view owner, const Fields& fields);

[[noreturn]] void fail_choice(std::string_view owner, std::string_view field,
                              std::string_view given, std::span<const char* const> names);

/// For a `fields_of` whose table is only read, as by `check`: tables bind writable objects.
template <class Options>
Options& bindable(const Options& options) {
  return const_cast<Options&>(options);
}

}  // namespace spanstep::internal
