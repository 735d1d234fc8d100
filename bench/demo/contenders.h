// The rules that the demo and the study compare.
#pragma once

#include <spanstep/recipes.h>

#include <string>
#include <vector>

namespace demo {

struct Contender {
  enum class Kind {
    headline,  ///< One of the few that the demo runs by default, and that the plot shows.
    other,
    variant,  ///< Of the one before it, whose rate it takes.
  };

  [[nodiscard]] double& rate() {
    return std::visit([](auto& options) -> double& { return options.lr; }, rule);
  }

  /// A rule for matrices leaves the embeddings, gains and head to `partner`.
  [[nodiscard]] spanstep::RecipeRules rules(const spanstep::Rule& partner) const;

  std::string name;
  spanstep::Rule rule;
  Kind kind = Kind::other;
};

/// Each at the rate that suits the default model, without weight decay. AdamW comes first.
std::vector<Contender> contenders();

/// `names` is "all", a list with commas, or empty for the headline rules. One that is named in a
/// list counts as a headline.
std::vector<Contender> choose(const std::string& names);

}  // namespace demo
