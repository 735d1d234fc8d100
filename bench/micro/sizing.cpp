// The time and memory of a step, for the shapes and rules of the caller's own job.
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <sstream>

#include "base/fail.h"
#include "common/flags.h"
#include "engine/definition.h"
#include "engine/rule_json.h"
#include "model.h"

namespace micro {
namespace {

using namespace spanstep;

constexpr const char* kUsage =
    "bench/run micro --shape 4096x1024 --rule muon\n"
    "  Gives a step's time and memory. Without these flags, or with a FILTER, it times the "
    "kernels.";

constexpr const char* kColumns = R"(
ms/step     The median time of a step over all the matrices, with the guard on, as by default.
ns/weight   The same for one weight. Under muon it grows with a matrix's shorter side.
state MB    What the rule keeps between steps, beside the weights and gradients.
scratch MB  What a step needs while it runs. It follows the largest matrix and the threads.
)";

struct Candidate {
  std::string label;
  Rule rule;
  Precision precision = {};
};

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text + separator);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::vector<Sides> parse_shapes(const std::string& text) {
  constexpr std::int64_t kLongest = 1 << 30;
  std::vector<Sides> matrices;
  for (const std::string& shape : split(text, ',')) {
    std::vector<std::int64_t> sides;
    for (const std::string& part : split(shape, 'x')) {
      const char* end = part.data() + part.size();
      if (std::from_chars(part.data(), end, sides.emplace_back()).ptr != end) sides.back() = 0;
    }
    if (sides.size() != 2 || std::ranges::min(sides) < 1 || std::ranges::max(sides) > kLongest) {
      internal::fail("--shape has \"", shape,
                     "\", but each must be ROWSxCOLUMNS, with sides from 1 to 2^30");
    }
    matrices.push_back({sides[0], sides[1]});
  }
  return matrices;
}

void check_room(const Model& model) {
  double needed = 0;
  for (const auto& [rows, columns] : model.matrices)
    needed += 8 * static_cast<double>(rows * columns);
  const auto present = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (needed > present) {
    internal::fail("--shape: the weights and gradients alone take ", std::llround(1e-6 * needed),
                   " MB, but this machine has ", std::llround(1e-6 * present));
  }
}

std::vector<Candidate> parse_rules(const std::string& text) {
  if (text.starts_with('{')) {
    Precision precision;
    const Rule rule = internal::parse_rule({"--rule", text.c_str()}, precision);
    return {{name_of(rule) + std::string(", as given"), rule, precision}};
  }
  std::vector<Rule> rules = text == "all" ? every_rule() : std::vector<Rule>();
  for (const std::string& name : rules.empty() ? split(text, ',') : std::vector<std::string>()) {
    const internal::Json json = {name};
    rules.push_back(internal::rule_named(&json, "--rule"));
  }
  std::vector<Candidate> candidates;
  for (const Rule& rule : rules) {
    candidates.push_back({name_of(rule), rule});
    if (!std::holds_alternative<Muon>(rule)) continue;
    candidates.push_back({"muon, 1 pole", Muon{.poles = 1}});
    candidates.push_back({"muon, newton_schulz", Muon{.method = MuonMethod::newton_schulz}});
  }
  return candidates;
}

/// Of at least three steps and a second, after one that allocates.
double median_seconds(Optimizer& optimizer) {
  optimizer.step();
  std::vector<double> times;
  for (double total = 0; times.size() < 3 || total < 1; total += times.back())
    times.push_back(seconds_of([&] { optimizer.step(); }));
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double state_bytes(const Optimizer& optimizer) {
  std::int64_t bytes = 0;
  for (std::int64_t id = 0; id < optimizer.param_count(); ++id) {
    for (const StateTensor& tensor : optimizer.state(ParamId(id)).tensors())
      bytes += tensor.view.size() * size_of(tensor.view.dtype);
  }
  return static_cast<double>(bytes);
}

}  // namespace

bool asks_for_sizing(std::span<char*> arguments) {
  return std::ranges::any_of(
      arguments, [](std::string_view argument) { return !argument.starts_with("--benchmark_"); });
}

void size_job(std::span<char*> arguments) {
  std::string shapes;
  std::string rules = "all";
  std::int64_t threads = omp_get_max_threads();
  const std::vector<bench::Flag> flags = {
      {.name = "--shape",
       .target = &shapes,
       .help = "ROWSxCOLUMNS, or several with commas (one block of GPT-2 small)",
       .kind = "LIST"},
      {.name = "--rule",
       .target = &rules,
       .help = "names with commas, or one rule's JSON options",
       .kind = "LIST"},
      {"--threads", &threads, "threads of a step", 1, 4096}};
  if (!bench::parse_flags(arguments, flags, kUsage)) return;
  Model model = {"", shapes.empty() ? gpt2_blocks(1) : parse_shapes(shapes)};
  const std::vector<Candidate> candidates = parse_rules(rules);
  check_room(model);

  std::printf("%s in float32; isa %s, threads %d\n\n%-30s %10s %10s %10s %11s\n",
              shapes.empty() ? "One block of GPT-2 small" : shapes.c_str(),
              name_of(available_isas().back()), static_cast<int>(threads), "rule", "ms/step",
              "ns/weight", "state MB", "scratch MB");
  for (const auto& [label, rule, precision] : candidates) {
    std::fflush(stdout);
    model.precision = precision;
    Bound bound(rule, model, {.threads = static_cast<int>(threads)});
    const double seconds = median_seconds(bound.optimizer);
    std::printf("%-30s %10.3f %10.2f %10.1f %11.1f\n", label.c_str(), 1e3 * seconds,
                1e9 * seconds / bound.values, 1e-6 * state_bytes(bound.optimizer),
                1e-6 * static_cast<double>(bound.optimizer.scratch_bytes()));
  }
  std::fputs(kColumns, stdout);
}

}  // namespace micro
