#include <cstring>

#include "base/crc32.h"
#include "kv/sample.h"
#include "kv/tokens.h"
#include "support/samples.h"

namespace test {
namespace {

using namespace spanstep;

/// With a right checksum.
Bytes sealed(Bytes bytes) {
  const std::uint32_t crc = internal::crc32(std::span(bytes).first(bytes.size() - 4));
  std::memcpy(&bytes[bytes.size() - 4], &crc, 4);
  return bytes;
}

TEST_CASE("a saved cache loads whole or not at all, and damage is called damage") {
  KvOptions options = {.kv_heads = 1,
                       .head_dim = 6,
                       .key_bits = 3,
                       .page_tokens = 4,
                       .value_dim = 5,
                       .draft_tokens = 1};
  KvCache source = filled(options, 10);
  observe(source, gaussian(12, 3));
  const Bytes bytes = saved(source);
  KvCache target = filled(options, 3);
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    check_error([&] { target.load(std::span(bytes).first(at)); }, {"cut short"},
                ErrorCode::corrupt);
    Bytes damaged = bytes;
    damaged[at] ^= std::byte{0x40};
    check_error([&] { target.load(damaged); }, {at < 4 ? "not a saved" : "checksum"},
                ErrorCode::corrupt);
  }
  Bytes newer = bytes;
  newer[4] = std::byte{3};
  check_error([&] { target.load(sealed(newer)); }, {"version is 3"}, ErrorCode::unsupported);
  CHECK(target.tokens() == 3);
  check_error([&] { KvCache({.kv_heads = 1, .head_dim = 6}).load(bytes); }, {"key_bits is 3"},
              ErrorCode::mismatch);
  options.open_dtype = DType::f16;
  check_error([&] { KvCache(options).load(bytes); }, {"open_dtype is f32", "f16"},
              ErrorCode::mismatch);
  options.value_dim = 0;
  check_error([&] { KvCache(options).load(bytes); }, {"value_dim is 5"}, ErrorCode::mismatch);

  // The statistics come along, so later pages get the same codes.
  target.load(bytes);
  for (KvCache* cache : {&source, &target})
    Tokens(source.options(), 20, 2).append_to(*cache, 0, 20);
  CHECK(bool(saved(target) == saved(source)));
  CHECK(same_bits(attend(target, Values(6, 1), 1), attend(source, Values(6, 1), 1)));
}

TEST_CASE("the stored cache of version 1 opens") {
  // Element i of its keys was sin(i), and of its values cos(i).
  KvCache cache({.kv_heads = 2, .head_dim = 6, .key_bits = 8, .value_bits = 7, .page_tokens = 4});
  cache.load(SPANSTEP_TEST_DATA "/kv_v1.bin");
  REQUIRE(cache.tokens() == 10);
  const Values keys = Tokens(cache).keys.values();
  const Values values = Tokens(cache).values.values();
  for (int i = 0; i < 120; ++i)
    CHECK(std::hypot(keys[i] - std::sin(i), values[i] - std::cos(i)) < 0.04);
}

TEST_CASE("the stored caches of version 1 with real heads open on every instruction set") {
  for (const std::int64_t dim : {64, 80, 128}) {
    for (const Isa isa : available_isas()) {
      INFO(dim << " on " << name_of(isa));
      KvCache cache({.kv_heads = 1, .head_dim = dim, .isa = isa});
      cache.load(SPANSTEP_TEST_DATA "/kv_v1_" + std::to_string(dim) + ".bin");
      REQUIRE(cache.tokens() == 133);
      // One wrong sign in the rotation would take the error past 0.19.
      CHECK(relative_error(Tokens(cache).keys.values(), sample_values(133 * dim, 1), {}) < 0.1);
      CHECK(relative_error(Tokens(cache).values.values(), sample_values(133 * dim, 2), {}) < 0.1);

      // It goes on with the levels that it had, and is saved as version 2.
      const Values before = Tokens(cache).run(0, 128);
      const Tokens more(cache.options(), 200);
      more.append_to(cache, 0, 200);
      KvCache copy(cache.options());
      copy.load(saved(cache));
      const Tokens after(copy);
      CHECK(after.run(0, 128) == before);
      CHECK(relative_error(after.run(133, 200), more.run(0, 200), {}) < 0.06);
      const Values queries = gaussian(2 * dim, 3);
      CHECK(relative_error(attend(copy, queries, 0.1), after.attention(queries, 1, 0.1).out, {}) <
            1e-4);

      // Once emptied it is a new cache, with today's levels.
      copy.truncate(0);
      CHECK(bool(saved(copy) == saved(KvCache(copy.options()))));
    }
  }
}

TEST_CASE("the stored cache of version 2 opens on every instruction set") {
  for (const Isa isa : available_isas()) {
    INFO(name_of(isa));
    KvOptions options = SampleCache::kOptions;
    options.isa = isa;
    KvCache cache(options);
    cache.load(SPANSTEP_TEST_DATA "/kv_v2.bin");
    REQUIRE(cache.tokens() == SampleCache::kTokens);
    const SampleCache sample;
    const Tokens given(options, SampleCache::kTokens, sample.keys, sample.values);
    const Tokens decoded(cache);
    CHECK(relative_error(decoded.keys.values(), sample.keys, {}) < 0.05);
    CHECK(relative_error(decoded.values.values(), sample.values, {}) < 0.09);
    // The outlier, and a second sink that goes without the means.
    const auto error_of = [&](int token) {
      return relative_error(decoded.run(token, 1), given.run(token, 1), {});
    };
    CHECK(std::min(error_of(50), error_of(99)) < 5e-4);
    CHECK(std::max(error_of(50), error_of(99)) < 0.2);
    // The statistics end the file.
    const Bytes stored = saved(cache);
    const Bytes fresh = saved(sample.make(isa));
    REQUIRE(stored.size() == fresh.size());
    const auto statistics = [](const Bytes& bytes) {
      Values numbers(3920);
      std::memcpy(numbers.data(), &bytes[bytes.size() - 4 - 4 * numbers.size()],
                  4 * numbers.size());
      return numbers;
    };
    CHECK(relative_error(statistics(stored), statistics(fresh), {}) < 1e-5);
  }
}

}  // namespace
}  // namespace test
