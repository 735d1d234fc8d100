// Runs a test's body on several ranks. One set of tests is linked with threads as the ranks
// (shard/threads_test.cpp), and with MPI's processes (mpi/ranks.cpp).
#pragma once

#include <spanstep/optimizer.h>

#include <functional>

namespace test {

inline constexpr int kMostRanks = 4;

struct Rank {
  int index = 0;
  int count = 1;
  std::function<spanstep::Optimizer(const spanstep::OptimizerOptions&)> make_optimizer;
};

/// The body may use CHECK, but must not throw. It cannot count on seeing another rank's variables.
void on_ranks(int count, const std::function<void(const Rank&)>& body);

}  // namespace test
