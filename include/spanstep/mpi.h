// Sharding on MPI. Link spanstep::mpi.
#pragma once

#include "spanstep/mpi_c_api.h"
#include "spanstep/optimizer.h"

namespace spanstep::mpi {

/// For `Optimizer(mpi::transport(communicator), options)`, which all of the communicator's ranks
/// construct together. It talks on a duplicate of the communicator, with the same error handler,
/// and only from the thread that calls the optimizer.
SPANSTEP_API std::unique_ptr<Transport> transport(MPI_Comm communicator);

}  // namespace spanstep::mpi
