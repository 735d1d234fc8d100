// The JSON form of options.
#pragma once

#include <memory>
#include <string>

#include "runtime/fields.h"

namespace spanstep {

inline constexpr std::size_t kMaxOptionsBytes = 1 << 20;
inline constexpr int kMaxJsonDepth = 16;

/// A JSON object of options. Null or blank text is an object with no members.
class JsonOptions {
 public:
  JsonOptions(std::string_view owner, const char* json);
  ~JsonOptions();

  /// Removes the member `name`, a string among `names`, and gives its index. Without that member
  /// it gives `fallback`, or throws if there is none.
  std::size_t take_choice(std::string_view name, std::span<const char* const> names,
                          std::optional<std::size_t> fallback = {});

  /// Assigns each remaining member to its field. An unknown name or a wrong type is an error.
  void read(std::string_view owner, const Fields& fields) const;

 private:
  struct Members;
  std::string_view owner_;
  std::unique_ptr<Members> members_;
};

/// The object that `JsonOptions::read` turns back into the same values.
std::string to_json(const Fields& fields);

}  // namespace spanstep
