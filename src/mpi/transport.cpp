// The only file that knows MPI.
#include <algorithm>
#include <array>
#include <numeric>

#include "base/fail.h"
#include "c_api/shard.h"
#include "spanstep/mpi.h"

namespace spanstep::mpi {
namespace {

using namespace internal;

void check(int result, std::string_view call) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> cause = {};
  int length = 0;
  MPI_Error_string(result, cause.data(), &length);
  fail_as(ErrorCode::io, call, " failed: ", cause.data());
}

bool holds(int (*query)(int*)) {
  int flag = 0;
  return query(&flag) == MPI_SUCCESS && flag != 0;
}

/// A buffer's parts as MPI takes them. A buffer has at most 1 GiB, so they fit an `int`.
struct Parts {
  explicit Parts(int ranks) : counts(ranks), starts(ranks) {}

  void assign(Transport::Sizes sizes) {
    std::ranges::copy(sizes, counts.begin());
    std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), 0);
  }

  std::vector<int> counts;
  std::vector<int> starts;
};

int checked_size(MPI_Comm communicator) {
  if (!holds(MPI_Initialized)) fail("a sharded optimizer needs MPI_Init to have been called");
  if (holds(MPI_Finalized)) fail("a sharded optimizer cannot be made after MPI_Finalize");
  if (communicator == MPI_COMM_NULL) fail("the communicator is MPI_COMM_NULL");
  int joins_two_groups = 0;
  check(MPI_Comm_test_inter(communicator, &joins_two_groups), "MPI_Comm_test_inter");
  if (joins_two_groups != 0) fail("the communicator is an intercommunicator; merge it first");
  int size = 0;
  check(MPI_Comm_size(communicator, &size), "MPI_Comm_size");
  return size;
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(MPI_Comm communicator)
      : ranks_(checked_size(communicator)), out_(ranks_), in_(ranks_) {
    check(MPI_Comm_rank(communicator, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_dup(communicator, &communicator_), "MPI_Comm_dup");
  }
  MpiTransport(const MpiTransport&) = delete;
  ~MpiTransport() override {
    if (!holds(MPI_Finalized)) MPI_Comm_free(&communicator_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int ranks() const override { return ranks_; }

  void all_to_all(const std::byte* out, Sizes out_sizes, std::byte* in, Sizes in_sizes) override {
    out_.assign(out_sizes);
    in_.assign(in_sizes);
    check(MPI_Alltoallv(out, out_.counts.data(), out_.starts.data(), MPI_BYTE, in,
                        in_.counts.data(), in_.starts.data(), MPI_BYTE, communicator()),
          "MPI_Alltoallv");
  }

  void all_gather(std::byte* parts, Sizes sizes) override {
    in_.assign(sizes);
    check(MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_BYTE, parts, in_.counts.data(), in_.starts.data(),
                         MPI_BYTE, communicator()),
          "MPI_Allgatherv");
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    check(MPI_Bcast(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, root, communicator()),
          "MPI_Bcast");
  }

 private:
  [[nodiscard]] MPI_Comm communicator() const {
    if (holds(MPI_Finalized)) fail("a sharded optimizer cannot be used after MPI_Finalize");
    return communicator_;
  }

  int ranks_;
  int rank_ = 0;
  Parts out_;
  Parts in_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
};

}  // namespace

std::unique_ptr<Transport> transport(MPI_Comm communicator) {
  return std::make_unique<MpiTransport>(communicator);
}

}  // namespace spanstep::mpi

spanstep_status spanstep_mpi_optimizer_create(MPI_Comm communicator, const char* options,
                                              spanstep_optimizer** out) {
  return spanstep::internal::c_api::create_sharded(
      [&] { return spanstep::mpi::transport(communicator); }, options, out);
}
