// Checkpoints among links, owners, limits and other processes.
#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "common/files.h"
#include "support/catch.h"
#include "support/checkpoints.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("paths that cannot be used are errors that name them") {
  const ScratchFolder folder;
  Network network = trained(1);
  Optimizer& optimizer = network.optimizer;
  check_error([&] { optimizer.load(folder.path / "none"); }, {"none", "No such file"},
              ErrorCode::io);
  check_error([&] { optimizer.load(folder.path); }, {"not a regular file"}, ErrorCode::io);
  check_error([&] { optimizer.save(folder.path); }, {"not a regular file"}, ErrorCode::io);
  check_error([&] { optimizer.save(folder.path / "no/file"); }, {"no/file", "No such file"},
              ErrorCode::io);

  const int rival = open((folder.path / "busy.partial").c_str(), O_CREAT | O_WRONLY, 0600);
  flock(rival, LOCK_EX);
  check_error([&] { optimizer.save(folder.path / "busy"); }, {"another save"}, ErrorCode::io);
  close(rival);

  optimizer.save(folder.path / "busy");
  permissions(folder.path / "busy", std::filesystem::perms(0640));
  create_symlink(folder.path / "busy", folder.path / "link");
  optimizer.save(folder.path / "link");
  CHECK(is_symlink(folder.path / "link"));
  CHECK(status(folder.path / "busy").permissions() == std::filesystem::perms(0640));
}

TEST_CASE("a save goes through links, and never replaces one") {
  const ScratchFolder folder;
  Network network = trained(1);
  create_directory(folder.path / "runs");
  create_symlink("runs/next", folder.path / "latest");
  create_symlink("../first", folder.path / "runs/next");
  network.optimizer.save(folder.path / "latest");
  CHECK((is_symlink(folder.path / "latest") && is_symlink(folder.path / "runs/next")));
  CHECK(network.optimizer.load(folder.path / "first").loaded == 9);

  create_symlink("loop", folder.path / "loop");
  check_error([&] { network.optimizer.save(folder.path / "loop"); }, {"loop", "symbolic links"},
              ErrorCode::io);
  CHECK(is_symlink(folder.path / "loop"));
}

TEST_CASE("a save keeps a file's mode and owner, and respects its protection") {
  constexpr uid_t kOther = 54321;
  const ScratchFolder folder;
  const std::filesystem::path path = folder.path / "state";
  Network network = trained(1);
  network.optimizer.save(path);
  permissions(path, std::filesystem::perms(0444));
  const bool is_root = geteuid() == 0;
  if (is_root) {
    REQUIRE(chown(path.c_str(), kOther, kOther) == 0);
    network.optimizer.save(path);
    struct stat now = {};
    stat(path.c_str(), &now);
    CHECK((now.st_uid == kOther && now.st_gid == kOther && (now.st_mode & 0777) == 0444));
    permissions(folder.path, std::filesystem::perms::all);
    REQUIRE(seteuid(kOther) == 0);
  }
  check_error([&] { network.optimizer.save(path); }, {"state", "Permission denied"}, ErrorCode::io);
  if (is_root) REQUIRE(seteuid(0) == 0);
}

TEST_CASE("a save that is killed, or refused space, leaves a whole checkpoint") {
  const ScratchFolder folder;
  const std::filesystem::path path = folder.path / "state";
  const Trial trial = {AdamW{}, {50000}};
  std::array<Rig, 3> rigs = {Rig(trial), Rig(trial), Rig(trial)};
  rigs[0].advance(0, 1);
  rigs[1].advance(0, 2);
  const auto loaded_steps = [&] {
    rigs[2].optimizer.load(path);
    return rigs[2].optimizer.step_count(ParamId(0));
  };
  rigs[0].optimizer.save(path);
  std::mt19937 random(5);
  for (int round = 0; round < 100; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      for (int turn = 1; turn < 10000; ++turn) rigs[turn % 2].optimizer.save(path);
      _exit(0);
    }
    REQUIRE(child > 0);
    usleep(random() % 20000);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    const Rig& source = rigs.at(loaded_steps() - 1);
    CHECK(same_bits(state_of(source.optimizer), state_of(rigs[2].optimizer)));
  }

  rigs[0].optimizer.save(path);
  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight = {300000, usual.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  check_error([&] { rigs[1].optimizer.save(path); }, {"state", "too large"}, ErrorCode::io);
  setrlimit(RLIMIT_FSIZE, &usual);
  CHECK(loaded_steps() == 1);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path), {}) == 1);
}

/// Every rule with every way to store weights and state.
std::vector<Trial> all_trials() {
  std::vector<Trial> trials;
  for (const auto& [name, rule] : all_rules()) {
    for (const DType weights : kDTypes) {
      for (const DType state : {DType::f32, DType::bf16}) {
        for (const HalfWeights keeping : {HalfWeights::master_copy, HalfWeights::stochastic}) {
          const bool large = weights == DType::bf16 && state == DType::bf16;
          trials.push_back({.rule = rule,
                            .shape = large ? Shape{2, 130, 140} : Shape{2, 6, 9},
                            .precision = {state, keeping},
                            .weight_type = weights,
                            .gradient_type = weights});
        }
      }
    }
  }
  return trials;
}

/// Seven steps, with options that the trial itself does not have.
void first_half(Rig& rig) {
  rig.optimizer.set_options({.max_grad_norm = 0.7, .threads = 1, .seed = 0xFEDCBA9876543210});
  rig.advance(0, 3);
  std::visit([](auto& options) { options.lr /= 3; }, rig.trial.rule);
  rig.optimizer.set_rule(rig.group, rig.trial.rule);
  rig.advance(3, 7);
}

void put(const std::filesystem::path& path, const Values& values) {
  bench::write_file(path, {reinterpret_cast<const char*>(values.data()), 4 * values.size()});
}

Values get(const std::filesystem::path& path) {
  const std::string bytes = bench::read_file(path);
  Values values(bytes.size() / 4);
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

TEST_CASE("a run resumed in a new process, on other threads and layouts, has the unbroken bits") {
  const ScratchFolder folder;
  int number = 0;
  for (const Trial& trial : all_trials()) {
    const std::string stem = folder.path / std::to_string(number++);
    Rig rig(trial);
    first_half(rig);
    rig.optimizer.save(stem);
    put(stem + ".weights", rig.weights.values());
    rig.advance(7, 14);
    put(stem + ".end", rig.snapshot());
  }
  setenv("SPANSTEP_RESUME_FROM", folder.path.c_str(), 1);
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string filter = "the second process";
  const std::array<char*, 3> arguments = {program.data(), filter.data(), nullptr};
  pid_t child = 0;
  REQUIRE(posix_spawn(&child, program.c_str(), nullptr, nullptr, arguments.data(), environ) == 0);
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(exists(folder.path / "resumed"));
}

TEST_CASE("the second process", "[.]") {
  const char* folder = std::getenv("SPANSTEP_RESUME_FROM");
  REQUIRE(folder != nullptr);
  int number = 0;
  for (Trial trial : all_trials()) {
    const std::string stem = folder + ('/' + std::to_string(number++));
    trial.options.threads = 3;
    trial.weight_layout = Layout::column_major;
    Rig rig(trial);
    CHECK(rig.optimizer.load(stem).loaded == 1);
    write(rig.weights.view, get(stem + ".weights"));
    rig.advance(7, 14);
    INFO(name_of(trial.rule) << ", trial " << number);
    CHECK(same_bits(rig.snapshot(), get(stem + ".end")));
  }
  bench::write_file(std::string(folder) + "/resumed", "");
}

TEST_CASE("a run that is killed resumes from its one file with the unbroken bits") {
  const ScratchFolder folder;
  const std::filesystem::path path = folder.path / "run";
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    const Trial trial = {
        .rule = rule, .shape = {2, 20, 33}, .weight_type = DType::bf16, .steps = 7};
    const pid_t child = fork();
    if (child == 0) {
      Rig doomed(trial);
      doomed.advance(0, 3);
      doomed.optimizer.save(path, {.weights = true, .metadata = {{"next", "3"}}});
      doomed.advance(3, 5);
      raise(SIGKILL);
    }
    REQUIRE(waitpid(child, nullptr, 0) == child);
    Rig rig(trial);
    write(rig.weights.view, {});
    rig.advance(std::stoi(rig.optimizer.load(path, {.weights = true}).metadata.at("next")),
                trial.steps);
    CHECK(same_bits(rig.weights.values(), trial.run()));
  }
}

std::int64_t resident_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST_CASE("a parameter that has never stepped has no resident state and none in a checkpoint") {
  constexpr std::int64_t kCount = 25'000'000;
  Rig rig({AdamW{}, {40}});
  const std::int64_t before = resident_bytes();
  const ParamId frozen =
      rig.optimizer.add_array(rig.group, "frozen", {static_cast<float*>(nullptr), {kCount}});
  rig.advance(0, 2);
  const Bytes file = saved(rig.optimizer);
  CHECK(file.size() < 2000);
  CHECK(rig.optimizer.load(file).loaded == 2);
  CHECK(resident_bytes() - before < kCount * 8 / 5);  // A sanitizer's shadow takes an eighth.
  CHECK(rig.optimizer.step_count(frozen) == 0);
}

}  // namespace
}  // namespace test
