// Any bytes either load, or are refused with the optimizer unchanged.
#include <spanstep/error.h>

#include <cstdlib>

#include "base/crc32.h"
#include "checkpoint/format.h"
#include "support/checkpoints.h"

namespace {

using namespace spanstep;
using namespace spanstep::internal;

void try_load(std::span<const std::byte> bytes, bool partial) {
  test::Network network = test::version_1_network();
  static const test::Values before = test::state_of(network.optimizer);
  try {
    network.optimizer.load(bytes, {.partial = partial});
  } catch (const Error&) {
    if (!test::same_bits(test::state_of(network.optimizer), before)) std::abort();
    return;
  }
  network.optimizer.step();
}

/// The same file with a right checksum, so that mutations reach what lies behind it.
test::Bytes resealed(std::span<const std::byte> bytes) {
  safetensors::Header header = safetensors::read_header(Source(bytes));
  const std::span<const std::byte> data = bytes.subspan(header.data_start);
  checkpoint::Checksum checksum(header);
  for (const auto& [name, entry] : header.tensors) {
    checksum.add(name, crc32(data.subspan(entry.begin, entry.end - entry.begin)));
  }
  header.metadata[checkpoint::kChecksumKey] = checksum.digits();
  return test::safetensors_file(encode(header).substr(8), data);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(data, size));
  try_load(bytes, true);
  test::Bytes sealed;
  try {
    sealed = resealed(bytes);
  } catch (const std::exception&) {
    return 0;
  }
  try_load(sealed, false);
  try_load(sealed, true);
  return 0;
}
