// The sharded optimizer on MPI. Link spanstep::mpi.
#pragma once

#include "spanstep/mpi_c_api.h"
#include "spanstep/optimizer.h"

namespace spanstep::mpi {

/// An `Optimizer` whose work and state are divided among the ranks of a communicator. All of them
/// construct it together, and destroy it before `MPI_Finalize`. It talks on a duplicate of the
/// communicator, and only from the thread that calls it.
class SPANSTEP_API ShardedOptimizer : public Optimizer {
 public:
  explicit ShardedOptimizer(MPI_Comm communicator, const OptimizerOptions& options = {});
};

}  // namespace spanstep::mpi
