#include "demo/contenders.h"

#include <algorithm>
#include <sstream>

namespace demo {

using namespace spanstep;

RecipeRules Contender::rules(const Rule& partner) const {
  const bool needs_matrices =
      std::holds_alternative<Muon>(rule) || std::holds_alternative<TiledMuon>(rule) ||
      std::holds_alternative<Rmnp>(rule) || std::holds_alternative<RowBlendAdamW>(rule);
  return {rule, needs_matrices ? partner : rule};
}

std::vector<Contender> contenders() {
  using Kind = Contender::Kind;
  const Muon muon = {.lr = 0.02, .weight_decay = 0};
  Muon iteration = muon;
  iteration.method = MuonMethod::newton_schulz;
  Muon one_pole = muon;
  one_pole.poles = 1;
  const auto named = [](const Rule& rule, Kind kind = Kind::other) {
    return Contender{name_of(rule), rule, kind};
  };
  return {named(AdamW{.lr = 6e-3, .beta2 = 0.95}, Kind::headline),
          named(muon, Kind::headline),
          {"muon+1pole", one_pole, Kind::variant},
          {"muon+newton_schulz", iteration, Kind::headline},
          named(AdEMAMix{.lr = 3e-3, .beta2 = 0.95, .beta3 = 0.99, .warmup_steps = 400},
                Kind::headline),
          named(ScheduleFreeAdamW{.lr = 0.012, .beta2 = 0.95, .warmup_steps = 20}),
          named(Adafactor{.lr = 0.03}, Kind::headline),
          named(Lion{.lr = 8e-4}),
          named(RmsProp{.lr = 3e-3, .alpha = 0.95}),
          named(Adagrad{.lr = 0.03}),
          named(Sgd{.lr = 0.2, .momentum = 0.9}),
          named(Rmnp{.lr = 6e-3}, Kind::headline),
          named(TiledMuon{.lr = 0.01}),
          named(RowBlendAdamW{.lr = 6e-3, .beta2 = 0.95, .row_blend_warmup_steps = 40}),
          named(CriticalMomenta{.lr = 8e-4, .beta2 = 0.95}),
          named(AdamCM{.lr = 2e-4, .beta2 = 0.95})};
}

std::vector<Contender> choose(const std::string& names) {
  const std::vector<Contender> all = contenders();
  std::vector<Contender> chosen;
  std::string known;
  for (const Contender& contender : all) {
    if (names == "all" || (names.empty() && contender.kind == Contender::Kind::headline))
      chosen.push_back(contender);
    known += contender.name + ", ";
  }
  std::istringstream list(names == "all" ? "" : names);
  for (std::string name; std::getline(list >> std::ws, name, ',');) {
    const auto found = std::ranges::find(all, name, &Contender::name);
    if (found == all.end())
      throw std::runtime_error(name.insert(0, "--rule has \"")
                                   .append("\", but must be one of ")
                                   .append(known)
                                   .append("or all"));
    chosen.push_back({name, found->rule, Contender::Kind::headline});
  }
  if (chosen.empty()) throw std::runtime_error("--rule names no rule");
  return chosen;
}

}  // namespace demo
