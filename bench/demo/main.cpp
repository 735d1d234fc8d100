// Trains one small transformer with several rules, then quantizes its keys and values.
#include <cstdio>

#include "common/chart.h"
#include "common/files.h"
#include "demo/compression.h"
#include "demo/contenders.h"
#include "demo/training.h"

namespace demo {
namespace {

constexpr const char* kUsage =
    R"(bench/run [FLAGS]          trains a byte-level transformer with several rules,
                           then quantizes its keys and values
bench/run study [FLAGS]    sweeps learning rates to find which rule trains best
bench/run mpi [FLAGS]      trains on several ranks, with the optimizer sharded among them
bench/run micro [FILTER]   times every kernel against this machine's limits
bench/run micro [FLAGS]    gives a step's time and memory, for your --shape and --rule
bench/run peers [FLAGS]    times the optimizers beside PyTorch's and ggml's
bench/run jax [FLAGS]      times whole training steps in JAX, beside optax
bench/run fine_tuning      compares the memory, time and loss of ways to fine-tune
bench/run llama [FLAGS]    times llama.cpp with the KV cache and with its own
bench/run kv [FLAGS]       measures the KV cache on real language models)";

void compare(std::span<char*> arguments) {
  Settings settings;
  std::string plot = SPANSTEP_SOURCE_DIR "/build/loss.svg";
  std::vector<bench::Flag> flags = settings.flags();
  flags.push_back({"--plot", &plot, "where the loss curves go"});
  std::string names;
  double rate = 0;
  flags.push_back({.name = "--rule",
                   .target = &names,
                   .help = "rules to train, such as adamw,lion; or all",
                   .kind = "NAMES"});
  flags.push_back({"--lr", &rate, "the learning rate of a single --rule"});
  if (!bench::parse_flags(arguments, flags, kUsage)) return;
  std::vector<Contender> list = choose(names);
  if (rate > 0 && list.size() > 1)
    throw std::runtime_error("--lr needs one rule: name it with --rule");
  if (rate > 0) list[0].rate() = rate;
  Contender partner = contenders().front();
  const Corpus corpus(settings.text, settings.shape.context);
  const Model start(settings.shape, settings.seed, static_cast<int>(settings.threads));
  bench::check_can_write(plot);
  std::printf("spanstep %s on %s, %ld threads: %ld weights learn %zu bytes of %s\n\n",
              spanstep::version(), name_of(spanstep::available_isas().back()),
              static_cast<long>(settings.threads), static_cast<long>(start.weights.size()),
              corpus.size(), corpus.name().c_str());
  std::fflush(stdout);

  std::vector<Run> runs;
  Model best = start;
  std::size_t winner = 0;
  for (const Contender& contender : list) {
    Model model = start;
    runs.push_back(train(model, corpus, contender.rules(partner.rule), settings, contender.name));
    if (runs.size() == 1 || runs.back().curve.back().loss < runs[winner].curve.back().loss) {
      winner = runs.size() - 1;
      best = model;
    }
  }

  const Batch validation = corpus.validation(kValidationWindows);
  bench::Panel panel = {"step", "validation loss (nats per byte)", {}};
  std::printf("\n%-24s %8s %15s  %17s\n", "rule", "rate", "validation loss", "optimizer ms/step");
  for (std::size_t i = 0; i < list.size(); ++i) {
    std::printf("%-24s %8g %15.4f  %17.3f", list[i].name.c_str(), list[i].rate(),
                runs[i].curve.back().loss, 1e3 * runs[i].optimizer_seconds);
    std::printf(runs[i].skipped_steps > 0 ? "  (the guard skipped steps)\n" : "\n");
    bench::Series& series = panel.series.emplace_back(bench::Series{list[i].name, {}});
    for (const Sample& sample : runs[i].curve) {
      series.points.push_back({static_cast<double>(sample.step), sample.loss});
    }
  }
  std::printf("%-33s %15.4f\n", "byte frequencies alone", corpus.frequency_loss(validation));
  bench::write_file(plot, bench::line_chart(corpus.name(), {panel}));
  std::printf("Rules for matrices leave the embeddings, gains and head to adamw at %g.\n",
              partner.rate());
  std::printf("Losses are in nats per byte. The curves are in %s\n", plot.c_str());

  std::printf("\nKeys and values of the %s model, in a KvCache with two pages for each window:\n",
              list[winner].name.c_str());
  print_compression(best, validation);
}

}  // namespace
}  // namespace demo

int main(int argc, char** argv) { return bench::run_program(argc, argv, demo::compare); }
