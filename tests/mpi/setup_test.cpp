// Runs on two ranks. Its one test case goes through MPI's whole life.
#include <spanstep/mpi.h>

#include "support/c_api.h"

namespace test {
namespace {

using spanstep::mpi::ShardedOptimizer;

TEST_CASE("misuse of MPI is an error, not an abort") {
  check_error([] { ShardedOptimizer{MPI_COMM_WORLD}; }, {"MPI_Init"});
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  spanstep_optimizer* handle = nullptr;
  refused(spanstep_mpi_optimizer_create(MPI_COMM_NULL, nullptr, &handle), "MPI_COMM_NULL");
  refused(spanstep_mpi_optimizer_create(MPI_COMM_WORLD, rank == 1 ? "{\"sed\": 1}" : "", &handle),
          "rank 1: ");
  CHECK(handle == nullptr);

  // The host's messages on its own communicator are left alone.
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  ShardedOptimizer optimizer(MPI_COMM_WORLD);
  CHECK(optimizer.step().applied);
  MPI_Send(&rank, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(received == 1 - rank);

  MPI_Finalize();
  check_error([&] { optimizer.step(); }, {"after MPI_Finalize"});
  check_error([] { ShardedOptimizer{MPI_COMM_WORLD}; }, {"after MPI_Finalize"});
}

}  // namespace
}  // namespace test
