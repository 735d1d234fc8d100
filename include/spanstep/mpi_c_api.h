/* The sharded optimizer on MPI, for C. Link spanstep::mpi_c. */
#ifndef SPANSTEP_MPI_C_API_H
#define SPANSTEP_MPI_C_API_H

#include <mpi.h>

#include "spanstep/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif

/* All ranks of the communicator call this together. Every spanstep_optimizer function takes the
 * result; destroy it before MPI_Finalize. The options are those of spanstep_optimizer_create. */
SPANSTEP_API spanstep_status spanstep_mpi_optimizer_create(MPI_Comm communicator,
                                                           const char* options,
                                                           spanstep_optimizer** out);

#ifdef __cplusplus
}
#endif

#endif
