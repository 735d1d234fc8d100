// Runs on two ranks. Its one test case goes through MPI's whole life.
#include <spanstep/mpi.h>

#include "support/c_api.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("misuse of MPI is an error, not an abort") {
  check_error([] { mpi::transport(MPI_COMM_WORLD); }, {"MPI_Init"});
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  spanstep_optimizer* handle = nullptr;
  refused(spanstep_mpi_optimizer_create(MPI_COMM_NULL, nullptr, &handle), "MPI_COMM_NULL");
  refused(spanstep_mpi_optimizer_create(MPI_COMM_WORLD, rank == 1 ? "{\"sed\": 1}" : "", &handle),
          "rank 1: ");
  CHECK(handle == nullptr);

  // An argument that only the C interface can get wrong leaves no rank waiting either.
  ok(spanstep_mpi_optimizer_create(MPI_COMM_WORLD, nullptr, &handle));
  const ScratchFolder folder;
  const std::string path = folder.path / "state";
  ok(spanstep_optimizer_save(handle, path.c_str()));
  const spanstep_status expected = rank == 1 ? SPANSTEP_INVALID_ARGUMENT : SPANSTEP_MISMATCH;
  refused(spanstep_optimizer_save(handle, rank == 1 ? nullptr : path.c_str()), "null pointer",
          expected);
  refused(spanstep_optimizer_load_with(handle, path.c_str(), rank == 1 ? "{\"half\": 1}" : ""),
          "half", expected);
  ok(spanstep_optimizer_step(handle, nullptr, nullptr));
  spanstep_optimizer_destroy(handle);

  // The host's messages on its own communicator are left alone.
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  Optimizer optimizer(mpi::transport(MPI_COMM_WORLD));
  CHECK(optimizer.step().applied);
  MPI_Send(&rank, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  CHECK(received == 1 - rank);

  MPI_Finalize();
  check_error([&] { optimizer.step(); }, {"after MPI_Finalize"});
  check_error([] { mpi::transport(MPI_COMM_WORLD); }, {"after MPI_Finalize"});
}

}  // namespace
}  // namespace test
