// Any bytes either load, or are refused with the optimizer unchanged.
#include <spanstep/error.h>

#include <cstdlib>

#include "base/crc32.h"
#include "checkpoint/format.h"
#include "support/checkpoints.h"

namespace {

using namespace spanstep;
using namespace spanstep::internal;

template <test::Network (*kMake)()>
void try_load(std::span<const std::byte> bytes, const LoadOptions& options) {
  test::Network network = kMake();
  static const test::Bytes before = test::saved(network.optimizer, {.weights = true});
  try {
    network.optimizer.load(bytes, options);
  } catch (const Error&) {
    if (test::saved(network.optimizer, {.weights = true}) != before) std::abort();
    return;
  }
  network.optimizer.step();
}

void try_loads(std::span<const std::byte> bytes) {
  const bool partial = bytes.size() % 5 != 1;
  try_load<test::version_1_network>(bytes, {.partial = partial});
  try_load<test::version_2_network>(bytes, {.partial = partial, .weights = bytes.size() % 3 != 1});
}

/// The same file with a right checksum, so that mutations reach what lies behind it.
test::Bytes resealed(std::span<const std::byte> bytes) {
  safetensors::Header header = safetensors::read_header(Source(bytes));
  const std::span<const std::byte> data = bytes.subspan(header.data_start);
  // Only the sample's key is kept among the host's.
  std::vector<std::string> keys;
  if (header.metadata.contains("epoch")) keys.emplace_back("epoch");
  const int version = header.metadata.at(checkpoint::kVersionKey) == "1" ? 1 : 2;
  header.metadata[checkpoint::kChecksumKey] =
      checkpoint::checksum(version, header, keys, [&](const std::string& name) {
        const safetensors::Entry& entry = header.tensors.at(name);
        return crc32(data.subspan(entry.begin, entry.end - entry.begin));
      });
  return test::safetensors_file(encode(header).substr(8), data);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(data, size));
  try_loads(bytes);
  test::Bytes sealed;
  try {
    sealed = resealed(bytes);
  } catch (const std::exception&) {
    return 0;
  }
  try_loads(sealed);
  return 0;
}
