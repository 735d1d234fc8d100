// Gives every rule the same learning-rate sweep, then three new seeds at its best rate.
#include <cstdio>
#include <sstream>

#include "common/chart.h"
#include "common/files.h"
#include "demo/contenders.h"
#include "demo/journal.h"

namespace demo {
namespace {

using spanstep::Rule;

constexpr const char* kUsage = R"(bench/run study [FLAGS]

Sweeps five learning rates for every rule, then trains three new seeds at the best one.
Finished runs are kept, so the same command resumes a study that was stopped.)";

constexpr std::array kSweep = {0.25, 0.5, 1.0, 2.0, 4.0};
constexpr int kSeeds = 3;
constexpr int kTurns = 25;

/// NaN counts as the worst.
double final_loss(const Run& run) { return std::fmin(run.curve.back().loss, INFINITY); }

struct Result {
  Contender best;
  double middle_rate = 0;
  std::vector<double> sweep = {};  ///< Empty for a variant.
  std::vector<Sample> mean = {};   ///< Over the seeds.
  double deviation = 0;            ///< Of their final losses.
  double optimizer_seconds = 0;
};

class Study {
 public:
  Study(const Settings& settings, const std::string& folder)
      : settings_(settings),
        corpus_(settings.text, settings.shape.context),
        journal_(folder, corpus_, settings) {}

  [[nodiscard]] const std::string& text_name() const { return corpus_.name(); }

  /// After those in `earlier`, the first of which is every matrix rule's partner.
  Result examine(Contender contender, std::span<Result> earlier) {
    Result result = {contender, contender.rate()};
    const Rule& partner = earlier.empty() ? contender.rule : earlier[0].best.rule;
    if (contender.kind == Contender::Kind::variant) {
      contender.rate() = earlier.back().best.rate();
    } else {
      for (const double factor : kSweep) {
        contender.rate() = result.middle_rate * factor;
        result.sweep.push_back(final_loss(run(contender, partner, settings_.seed)));
      }
      contender.rate() = result.middle_rate *
                         kSweep[std::ranges::min_element(result.sweep) - result.sweep.begin()];
    }
    result.best = contender;

    std::vector<double> finals;
    for (int seed = 1; seed <= kSeeds; ++seed) {
      const Run& one = run(contender, partner, settings_.seed + seed);
      result.mean.resize(one.curve.size());
      for (std::size_t i = 0; i < one.curve.size(); ++i) {
        result.mean[i].step = one.curve[i].step;
        result.mean[i].loss += one.curve[i].loss / kSeeds;
      }
      finals.push_back(final_loss(one));
    }
    for (const double loss : finals)
      result.deviation += std::pow(loss - result.mean.back().loss, 2);
    result.deviation = std::sqrt(result.deviation / (kSeeds - 1));
    return result;
  }

  /// A shared machine's speed drifts between runs. So the rules take turns here, and each one's
  /// clock gets the median of its own step, plus that of the forward and backward pass, which all
  /// share.
  void set_clocks(std::vector<Result>& results) {
    Model model(settings_.shape, settings_.seed, static_cast<int>(settings_.threads));
    std::vector<spanstep::Optimizer> optimizers;
    optimizers.reserve(results.size());
    for (const Result& result : results)
      optimizers.push_back(
          optimizer_for(model, result.best.rules(results[0].best.rule), settings_));
    std::mt19937_64 random(settings_.seed);
    std::vector<double> passes;
    std::vector<std::vector<double>> steps(results.size());
    for (std::size_t turn = 0; turn < kTurns * results.size(); ++turn) {
      const double start = now();
      model.learn(corpus_.sample(settings_.batch, random));
      const double middle = now();
      optimizers[turn % results.size()].step({.lr_scale = 0.1});
      steps[turn % results.size()].push_back(now() - middle);
      passes.push_back(middle - start);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      results[i].optimizer_seconds = median(steps[i]);
      for (Sample& sample : results[i].mean)
        sample.seconds =
            static_cast<double>(sample.step) * (median(passes) + results[i].optimizer_seconds);
    }
  }

 private:
  const Run& run(Contender contender, const Rule& partner, std::int64_t seed) {
    const spanstep::RecipeRules rules = contender.rules(partner);
    std::ostringstream name;
    name << contender.name << " lr " << contender.rate() << '/'
         << Contender{"", rules.partner}.rate() << " seed " << seed;
    return journal_.run(name.str(), [&] {
      Settings settings = settings_;
      settings.seed = seed;
      Model model(settings.shape, seed, static_cast<int>(settings.threads));
      return train(model, corpus_, rules, settings, name.str());
    });
  }

  Settings settings_;
  Corpus corpus_;
  Journal journal_;
};

/// Prints the steps and seconds at which the curve first gets down to `target`.
void print_arrival(const std::vector<Sample>& curve, double target) {
  const auto after = std::ranges::find_if(curve, [&](const Sample& s) { return s.loss <= target; });
  if (after == curve.end()) {
    std::printf(" never | never |");
    return;
  }
  const Sample& before = after == curve.begin() ? *after : after[-1];
  const double share =
      after == curve.begin() ? 0 : (before.loss - target) / (before.loss - after->loss);
  std::printf(" %.0f | %.1f |", std::lerp(before.step, after->step, share),
              std::lerp(before.seconds, after->seconds, share));
}

void print_tables(std::vector<Result> results) {
  std::printf("\n| Rule | Middle rate | Loss at 1/4 | 1/2 | 1 | 2 | 4 times that |\n");
  std::printf("| --- | --- | --- | --- | --- | --- | --- |\n");
  for (const Result& result : results) {
    if (result.sweep.empty()) continue;
    std::printf("| `%s` | %g |", result.best.name.c_str(), result.middle_rate);
    for (const double loss : result.sweep) std::printf(" %.3f |", loss);
    std::printf("\n");
  }
  std::printf(
      "\n| Rule | Best rate | Final loss, mean ± sd | Steps to AdamW's | Seconds to AdamW's | "
      "Optimizer ms/step |\n");
  std::printf("| --- | --- | --- | --- | --- | --- |\n");
  for (Result& result : results) {
    const auto best = std::ranges::min_element(result.sweep);
    const bool at_edge =
        !result.sweep.empty() && (best == result.sweep.begin() || best + 1 == result.sweep.end());
    std::printf("| `%s` | %g%s | %.3f ± %.3f |", result.best.name.c_str(), result.best.rate(),
                at_edge ? " (the sweep's edge)" : "", result.mean.back().loss, result.deviation);
    print_arrival(result.mean, results[0].mean.back().loss);
    std::printf(" %.2f |\n", 1e3 * result.optimizer_seconds);
  }
}

void study(std::span<char*> arguments) {
  Settings settings;
  std::string folder = SPANSTEP_SOURCE_DIR "/build/study";
  std::vector<bench::Flag> flags = settings.flags();
  flags.push_back({"--folder", &folder, "where finished runs and the plot go"});
  std::string names = "all";
  flags.push_back({.name = "--rule",
                   .target = &names,
                   .help = "rules to compare with adamw, such as muon,lion",
                   .kind = "NAMES"});
  if (!bench::parse_flags(arguments, flags, kUsage)) return;
  std::vector<Contender> list = choose(names);
  std::erase_if(list, [](const Contender& contender) { return contender.name == "adamw"; });
  list.insert(list.begin(), contenders().front());

  Study runs(settings, folder);
  std::vector<Result> results;
  results.reserve(list.size());
  for (const Contender& contender : list) results.push_back(runs.examine(contender, results));
  runs.set_clocks(results);
  print_tables(results);

  const char* loss = "validation loss (nats per byte)";
  std::vector<bench::Panel> panels = {{"step", loss, {}}, {"seconds of training", loss, {}}};
  for (const Result& result : results) {
    if (result.best.kind != Contender::Kind::headline) continue;
    for (bench::Panel& panel : panels) panel.series.push_back({result.best.name, {}});
    for (const Sample& sample : result.mean) {
      panels[0].series.back().points.push_back({static_cast<double>(sample.step), sample.loss});
      panels[1].series.back().points.push_back({sample.seconds, sample.loss});
    }
  }
  const std::string plot = folder + "/study.svg";
  bench::write_file(
      plot, bench::line_chart(
                runs.text_name() + ": each rule at its best rate, mean of three seeds", panels));
  std::printf("\nThe curves are in %s\n", plot.c_str());
}

}  // namespace
}  // namespace demo

int main(int argc, char** argv) { return bench::run_program(argc, argv, demo::study); }
