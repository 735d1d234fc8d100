// What a sharded optimizer needs from the network. spanstep/mpi.h has it for MPI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "spanstep/version.h"

namespace spanstep {

/// Three blocking collectives, which all ranks call in the same order, from the thread that calls
/// the optimizer. A buffer holds one part for each rank, end to end in the order of the ranks;
/// `sizes` gives their bytes, which may be 0. No buffer is larger than 1 GiB.
///
/// A call that fails throws. The optimizer passes that on, and refuses all later collective calls.
class SPANSTEP_API Transport {
 public:
  using Sizes = std::span<const std::int64_t>;

  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;

  /// Sends part r of `out` to rank r, and receives part r of `in` from it, this rank included.
  virtual void all_to_all(const std::byte* out, Sizes out_sizes, std::byte* in, Sizes in_sizes) = 0;

  /// This rank's part is filled in; receives the others.
  virtual void all_gather(std::byte* parts, Sizes sizes) = 0;

  virtual void broadcast(std::span<std::byte> bytes, int root) = 0;
};

}  // namespace spanstep
