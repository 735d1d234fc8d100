#include "support/ranks.h"

#include <spanstep/mpi.h>

#include <stdexcept>

namespace test {
namespace {

struct Session {
  Session() {
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
  }
  ~Session() { MPI_Finalize(); }

  int rank = 0;
  int size = 0;
};

}  // namespace

void on_ranks(int count, const std::function<void(const Rank&)>& body) {
  static const Session session;
  if (count > session.size) throw std::logic_error("start this test with mpirun -n 4");
  MPI_Comm some = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, session.rank < count ? 0 : MPI_UNDEFINED, session.rank, &some);
  if (some == MPI_COMM_NULL) return;
  body({session.rank, count, [&](const spanstep::OptimizerOptions& options) {
          return spanstep::Optimizer(spanstep::mpi::transport(some), options);
        }});
  MPI_Comm_free(&some);
}

}  // namespace test
