// The demo's data-parallel mode: the same run on one rank and on all, then the step at a larger
// size.
#include <spanstep/mpi.h>

#include <chrono>
#include <cstdio>
#include <numeric>
#include <thread>

#include "demo/training.h"

namespace demo {
namespace {

constexpr const char* kUsage =
    R"(bench/run mpi [--ranks N] [FLAGS]
trains the demo's transformer with Muon on one rank and on N (2), each with its share of every batch)";

int ask(int (*query)(MPI_Comm, int*)) {
  int answer = 0;
  query(MPI_COMM_WORLD, &answer);
  return answer;
}

/// A barrier at which waiting ranks leave the cores to the one that works.
void rest_until_all_arrive() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

spanstep::Optimizer make_sharded(const spanstep::OptimizerOptions& options) {
  return spanstep::Optimizer(spanstep::mpi::transport(MPI_COMM_WORLD), options);
}

/// The largest share of a model's state that one rank holds.
double largest_share(const Model& model, const spanstep::RecipeRules& rules, int ranks) {
  std::vector<spanstep::ParamSpec> specs;
  for (const auto& [name, kind, values] : model.weights.tensors) {
    specs.push_back({kind == Kind::hidden ? rules.matrix : rules.partner,
                     spanstep::matrix(values.data(), values.rows(), values.cols())});
  }
  std::vector<double> bytes(ranks);
  for (const spanstep::Shard& shard : plan_shards(specs, ranks)) {
    const spanstep::ParamSpec& spec = specs[shard.param];
    bytes[shard.rank] +=
        static_cast<double>(spanstep::State(spec.rule, shard.of(spec.weights)).bytes());
  }
  return std::ranges::max(bytes) / std::accumulate(bytes.begin(), bytes.end(), 0.0);
}

/// Times one process and all ranks by turns, on the hidden matrices of GPT-2 small's layers.
void time_steps(std::int64_t layers, const spanstep::Rule& rule, const Settings& settings,
                const Peers& peers) {
  const spanstep::OptimizerOptions options = {.threads = static_cast<int>(settings.threads)};
  std::array<spanstep::Optimizer, 2> optimizers = {spanstep::Optimizer(options),
                                                   make_sharded(options)};
  std::vector<std::vector<float>> buffers(8 * layers);
  std::mt19937 random(peers.rank);
  for (spanstep::Optimizer& optimizer : optimizers) optimizer.add_group(rule);
  for (std::size_t i = 0; i < buffers.size(); i += 2) {
    constexpr std::array<std::array<std::int64_t, 2>, 4> kShapes = {
        {{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}}};
    const auto [rows, columns] = kShapes[i / 2 % 4];
    buffers[i].resize(rows * columns);
    std::generate_n(back_inserter(buffers[i + 1]), rows * columns,
                    [&] { return std::normal_distribution<float>()(random); });
    for (spanstep::Optimizer& optimizer : std::span(optimizers).subspan(peers.rank == 0 ? 0 : 1)) {
      optimizer.add(spanstep::GroupId(0), std::to_string(i),
                    spanstep::matrix(buffers[i].data(), rows, columns),
                    spanstep::matrix(buffers[i + 1].data(), rows, columns));
    }
  }
  std::array<std::array<double, 7>, 2> seconds = {};
  for (std::size_t round = 0; round < seconds[0].size(); ++round) {
    for (const int sharded : {0, 1}) {
      rest_until_all_arrive();
      const double start = MPI_Wtime();
      optimizers[sharded].step();
      seconds[sharded][round] = MPI_Wtime() - start;
    }
  }
  for (auto& times : seconds) std::ranges::sort(times);
  if (peers.rank != 0) return;
  std::printf(
      "\nA Muon step on %ld layers of GPT-2 small takes %.0f ms in one process, and %.0f ms on %d "
      "ranks\nwith their communication: %.2f times as fast.\n",
      static_cast<long>(layers), 1e3 * seconds[0][3], 1e3 * seconds[1][3], peers.ranks,
      seconds[0][3] / seconds[1][3]);
}

void compare(std::span<char*> arguments) {
  Settings settings;
  settings.threads = 1;
  std::int64_t timed_layers = 2;
  std::vector<bench::Flag> flags = settings.flags();
  flags.push_back({"--timed-layers", &timed_layers, "GPT-2 layers to time a step on", 0, 48});
  const Peers peers = {ask(MPI_Comm_rank), ask(MPI_Comm_size), make_sharded};
  if (peers.rank != 0 && std::freopen("/dev/null", "w", stdout) == nullptr) {
    throw std::runtime_error("cannot open /dev/null");
  }
  if (!bench::parse_flags(arguments, flags, kUsage)) return;
  if (settings.batch % peers.ranks != 0) {
    throw std::runtime_error("--batch is " + std::to_string(settings.batch) + ", but " +
                             std::to_string(peers.ranks) + " ranks must divide it");
  }
  const Corpus corpus(settings.text, settings.shape.context);
  const Model start(settings.shape, settings.seed, static_cast<int>(settings.threads));
  const spanstep::RecipeRules rules = {spanstep::Muon{.lr = 0.02, .weight_decay = 0},
                                       spanstep::AdamW{.lr = 6e-3, .beta2 = 0.95}};

  Model model = start;
  const Run alone = peers.rank == 0 ? train(model, corpus, rules, settings, "one process") : Run();
  rest_until_all_arrive();
  model = start;
  const Run together = train(model, corpus, rules, settings, "all ranks", peers);
  if (peers.rank == 0) {
    std::printf("\nranks  validation loss  seconds  optimizer ms/step  most state on a rank\n");
    for (const auto& [run, ranks] : {std::pair(&alone, 1), std::pair(&together, peers.ranks)}) {
      std::printf("%5d  %15.4f  %7.1f  %17.3f  %19.0f%%\n", ranks, run->curve.back().loss,
                  run->curve.back().seconds, 1e3 * run->optimizer_seconds,
                  100 * largest_share(model, rules, ranks));
    }
    std::printf("A sharded step includes its communication, and the wait for the slowest rank.\n");
  }
  if (timed_layers > 0) time_steps(timed_layers, rules.matrix, settings, peers);
}

}  // namespace
}  // namespace demo

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  // Without MPI_Finalize, the launcher ends the other ranks too.
  if (bench::run_program(argc, argv, demo::compare) != 0) return 1;
  MPI_Finalize();
}
