// The JSON form of options.
#pragma once

#include "base/fields.h"
#include "base/json.h"

namespace spanstep::internal {

inline constexpr std::size_t kMaxOptionsBytes = 1 << 20;

class JsonOptions {
 public:
  /// Null or blank text is an object with no members.
  JsonOptions(std::string_view owner, const char* json);
  JsonOptions(std::string_view owner, const Json& json);

  [[nodiscard]] std::string_view owner() const { return owner_; }

  /// Removes a member and gives it, if there is one.
  std::optional<Json> take(std::string_view name);

  /// Removes the member `name`, which must be a string among `names`, and gives its index.
  std::size_t take_choice(std::string_view name, std::span<const char* const> names);

  /// Assigns each remaining member to its field. An unknown name or a wrong type is an error.
  void read(std::string_view owner, const Fields& fields) const;

 private:
  std::string_view owner_;
  Json::Object members_;
};

/// The object that `JsonOptions::read` turns back into the same values.
Json to_json(const Fields& fields);

}  // namespace spanstep::internal
