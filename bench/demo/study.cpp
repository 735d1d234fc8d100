// Gives every rule the same learning-rate sweep, then three new seeds at its best rate.
#include <cstdio>
#include <sstream>

#include "common/chart.h"
#include "common/files.h"
#include "demo/journal.h"

namespace demo {
namespace {

using spanstep::Rule;

constexpr const char* kUsage = R"(bench/run study [FLAGS]

Sweeps five learning rates for every rule, then trains three new seeds at the best one.
Finished runs are kept, so the same command resumes a study that was stopped.)";

constexpr std::array kSweep = {0.25, 0.5, 1.0, 2.0, 4.0};
constexpr int kSeeds = 3;

/// Each at the middle of its sweep, without weight decay. AdamW comes first: its best rate serves
/// the other rules' embeddings, gains and head.
const std::vector<Rule> kRules = {
    spanstep::AdamW{.lr = 6e-3, .beta2 = 0.95},
    spanstep::Muon{.lr = 0.02, .weight_decay = 0},
    spanstep::TiledMuon{.lr = 0.02},
    spanstep::Rmnp{.lr = 3e-3},
    spanstep::RowBlendAdamW{.lr = 6e-3, .beta2 = 0.95, .row_blend_warmup_steps = 40},
    spanstep::AdamCM{.lr = 2e-4, .beta2 = 0.95},
    spanstep::CriticalMomenta{.lr = 4e-4, .beta2 = 0.95}};

double& rate_of(Rule& rule) {
  return std::visit([](auto& options) -> double& { return options.lr; }, rule);
}

/// NaN counts as the worst.
double final_loss(const Run& run) { return std::fmin(run.curve.back().loss, INFINITY); }

struct Result {
  Rule rule;
  std::vector<double> sweep;
  std::vector<Sample> mean;  ///< Over the seeds.
  double deviation = 0;      ///< Of their final losses.
  double optimizer_seconds = 0;
};

class Study {
 public:
  Study(const Settings& settings, const std::string& folder)
      : settings_(settings),
        corpus_(settings.text, settings.shape.context),
        journal_(folder, corpus_, settings) {}

  [[nodiscard]] const std::string& text_name() const { return corpus_.name(); }

  Result examine(Rule rule, const Rule* partner) {
    Result result;
    const double middle = rate_of(rule);
    for (const double factor : kSweep) {
      rate_of(rule) = middle * factor;
      result.sweep.push_back(final_loss(run(rule, partner, settings_.seed)));
    }
    rate_of(rule) = middle * kSweep[std::ranges::min_element(result.sweep) - result.sweep.begin()];
    result.rule = rule;

    std::vector<double> finals;
    for (int seed = 1; seed <= kSeeds; ++seed) {
      const Run& one = run(rule, partner, settings_.seed + seed);
      result.mean.resize(one.curve.size());
      for (std::size_t i = 0; i < one.curve.size(); ++i) {
        result.mean[i].step = one.curve[i].step;
        result.mean[i].seconds += one.curve[i].seconds / kSeeds;
        result.mean[i].loss += one.curve[i].loss / kSeeds;
      }
      result.optimizer_seconds += one.optimizer_seconds / kSeeds;
      finals.push_back(final_loss(one));
    }
    for (const double loss : finals)
      result.deviation += std::pow(loss - result.mean.back().loss, 2);
    result.deviation = std::sqrt(result.deviation / (kSeeds - 1));
    return result;
  }

 private:
  const Run& run(Rule rule, const Rule* partner, std::int64_t seed) {
    Rule rest = partner == nullptr ? rule : *partner;
    std::ostringstream name;
    name << name_of(rule) << " lr " << rate_of(rule) << '/' << rate_of(rest) << " seed " << seed;
    return journal_.run(name.str(), [&] {
      Settings settings = settings_;
      settings.seed = seed;
      Model model(settings.shape, seed, static_cast<int>(settings.threads));
      return train(model, corpus_, {rule, rest}, settings, name.str());
    });
  }

  Settings settings_;
  Corpus corpus_;
  Journal journal_;
};

/// The forward and backward pass is the same under every rule, but a shared machine's speed drifts
/// between runs. So every rule's clock gets the pass's mean time, plus its own optimizer's.
void level_clocks(std::vector<Result>& results) {
  double pass_seconds = 0;
  for (const Result& result : results) {
    const Sample& last = result.mean.back();
    pass_seconds += last.seconds / static_cast<double>(last.step) - result.optimizer_seconds;
  }
  pass_seconds /= static_cast<double>(results.size());
  for (Result& result : results) {
    for (Sample& sample : result.mean) {
      sample.seconds = static_cast<double>(sample.step) * (pass_seconds + result.optimizer_seconds);
    }
  }
}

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
  for (std::size_t i = 0; i < results.size(); ++i) {
    Rule middle = kRules[i];
    std::printf("| `%s` | %g |", name_of(middle), rate_of(middle));
    for (const double loss : results[i].sweep) std::printf(" %.3f |", loss);
    std::printf("\n");
  }
  std::printf(
      "\n| Rule | Best rate | Final loss, mean ± sd | Steps to AdamW's | Seconds to AdamW's | "
      "Optimizer ms/step |\n");
  std::printf("| --- | --- | --- | --- | --- | --- |\n");
  for (Result& result : results) {
    const double best = std::ranges::min(result.sweep);
    const bool at_edge = best == result.sweep.front() || best == result.sweep.back();
    std::printf("| `%s` | %g%s | %.3f ± %.3f |", name_of(result.rule), rate_of(result.rule),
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
  if (!bench::parse_flags(arguments, flags, kUsage)) return;

  Study runs(settings, folder);
  std::vector<Result> results;
  for (const Rule& rule : kRules) {
    const bool takes_all = std::visit(
        [](const auto& r) {
          return requires { r.buffer_capacity; };
        },
        rule);
    results.push_back(
        runs.examine(rule, results.empty() || takes_all ? nullptr : &results[0].rule));
  }
  level_clocks(results);
  print_tables(results);

  const char* loss = "validation loss (nats per byte)";
  std::vector<bench::Panel> panels = {{"step", loss, {}}, {"seconds of training", loss, {}}};
  for (const Result& result : results) {
    for (bench::Panel& panel : panels) panel.series.push_back({name_of(result.rule), {}});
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
