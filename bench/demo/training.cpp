#include "demo/training.h"

#include <spanstep/eigen.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <thread>

namespace demo {
namespace {

constexpr std::int64_t kSamples = 16;

Model averaged(Model model, const spanstep::Optimizer& optimizer) {
  for (std::size_t i = 0; i < model.weights.tensors.size(); ++i) {
    optimizer.average(spanstep::ParamId(i), spanstep::view(model.weights.tensors[i].values));
  }
  return model;
}

/// One line that is rewritten on a terminal, and a line for each quarter in a log.
void show_progress(const std::string& label, const Run& run, std::int64_t steps) {
  const Sample& sample = run.curve.back();
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const bool last = sample.step == steps;
  if (!terminal && !last && run.curve.size() % (kSamples / 4) != 0) return;
  std::fprintf(stderr, "%-44s step %4ld/%ld  validation loss %.4f  %5.1f s%c", label.c_str(),
               static_cast<long>(sample.step), static_cast<long>(steps), sample.loss,
               sample.seconds, terminal && !last ? '\r' : '\n');
}

}  // namespace

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

Settings::Settings() : threads(std::clamp(std::thread::hardware_concurrency(), 1U, 4U)) {}

std::vector<bench::Flag> Settings::flags() {
  return {{"--text", &text, "any file to learn (the repository's docs and sources)"},
          {"--steps", &steps, "training steps of each run", 1},
          {"--batch", &batch, "windows of text in a step", 1, 4096},
          {"--context", &shape.context, "bytes in a window", 1, 4096},
          {"--layers", &shape.layers, "transformer layers", 1, 128},
          {"--width", &shape.width, "width of the model", 1, 8192},
          {"--heads", &shape.heads, "attention heads", 1, 8192},
          {"--seed", &seed, "of the first weights and the batches"},
          {"--threads", &threads, "threads", 1, 1024},
          {.name = "--state-dtype",
           .target = &state_dtype,
           .help = "of the moments: f32, bf16 or i8",
           .kind = "TYPE"}};
}

spanstep::Precision Settings::precision() const {
  if (state_dtype == "f32") return {};
  if (state_dtype == "bf16") return {spanstep::DType::bf16};
  if (state_dtype == "i8") return {spanstep::DType::i8};
  throw std::runtime_error("--state-dtype is \"" + state_dtype + "\", but must be f32, bf16 or i8");
}

spanstep::Optimizer optimizer_for(Model& model, const spanstep::RecipeRules& rules,
                                  const Settings& settings, const Peers& peers) {
  spanstep::Optimizer optimizer =
      peers.make_optimizer({.max_grad_norm = 1.0, .threads = static_cast<int>(settings.threads)});
  const spanstep::RecipeGroups groups =
      optimizer.add_groups(rules.matrix, rules.partner, settings.precision());
  for (std::size_t i = 0; i < model.weights.tensors.size(); ++i) {
    auto& [name, kind, values] = model.weights.tensors[i];
    optimizer.add(groups, name, spanstep::view(values),
                  spanstep::view(model.gradients.tensors[i].values),
                  kind == Kind::hidden ? spanstep::Role::by_shape : spanstep::Role::partner);
  }
  return optimizer;
}

Run train(Model& model, const Corpus& corpus, const spanstep::RecipeRules& rules,
          const Settings& settings, const std::string& label, const Peers& peers) {
  spanstep::Optimizer optimizer = optimizer_for(model, rules, settings, peers);
  const bool is_schedule_free = std::holds_alternative<spanstep::ScheduleFreeAdamW>(rules.matrix);
  const std::int64_t steps = settings.steps;
  const spanstep::WsdSchedule schedule = {
      .warmup_steps = steps / 20, .total_steps = steps, .decay_steps = steps * 2 / 5};
  const Batch validation = corpus.validation(kValidationWindows);
  std::mt19937_64 random(settings.seed);

  Run run;
  std::vector<double> step_seconds;
  double seconds = 0;
  for (std::int64_t step = 0; step < steps; ++step) {
    const double start = now();
    const Batch batch = corpus.sample(settings.batch, random);
    const std::int64_t share = settings.batch / peers.ranks;
    model.learn({batch.begin() + peers.rank * share, batch.begin() + (peers.rank + 1) * share});
    const double middle = now();
    if (!optimizer.step({.lr_scale = is_schedule_free ? 1 : schedule(step)}).applied)
      ++run.skipped_steps;
    step_seconds.push_back(now() - middle);
    seconds += now() - start;
    if ((step + 1) * kSamples / steps > step * kSamples / steps) {
      run.curve.push_back({step + 1, seconds,
                           is_schedule_free ? averaged(model, optimizer).loss(validation)
                                            : model.loss(validation)});
      if (peers.rank == 0) show_progress(label, run, steps);
    }
  }
  run.optimizer_seconds = median(step_seconds);
  return run;
}

}  // namespace demo
