#include <cmath>

#include "support/allocations.h"
#include "support/c_api.h"
#include "support/executors.h"
#include "support/samples.h"
#include "support/scratch_folder.h"
#include "support/tensor.h"

namespace test {
namespace {

using namespace spanstep;
using Bytes = std::vector<std::byte>;

/// Keys with offsets and a few wide channels, as real ones have, and plain values.
struct Tokens {
  Tokens(const KvOptions& o, std::int64_t count)
      : keys({o.kv_heads, count, o.head_dim}),
        values({o.kv_heads, count, o.head_dim}, gaussian(keys.view.size(), 2)) {
    Values numbers = gaussian(keys.view.size(), 1);
    for (std::int64_t i = 0; i < std::ssize(numbers); ++i) {
      const std::int64_t channel = i % o.head_dim;
      numbers[i] = numbers[i] * (channel % 16 == 3 ? 4.0F : 1.0F) + static_cast<float>(channel % 5);
    }
    write(keys.view, numbers);
  }

  explicit Tokens(KvCache& cache) : Tokens(cache.options(), cache.tokens()) {
    cache.read(0, keys.view, values.view);
  }

  void append_to(KvCache& cache, std::int64_t first, std::int64_t count) const {
    cache.append(keys.view.slice(1, first, count), values.view.slice(1, first, count));
  }

  [[nodiscard]] Values attention(const Values& queries, double scale) const {
    const auto [heads, tokens, dim] = keys.view.shape;
    const Values k = keys.values();
    const Values v = values.values();
    Values out;
    for (std::int64_t start = 0; start < std::ssize(queries); start += dim) {
      const std::int64_t base = start * heads / std::ssize(queries) * tokens * dim;
      std::vector<double> sums(dim + 1);
      for (std::int64_t t = 0; t < tokens; ++t) {
        double score = 0;
        for (std::int64_t c = 0; c < dim; ++c)
          score += double{queries[start + c]} * k[base + t * dim + c];
        const double weight = std::exp(scale * score);
        for (std::int64_t c = 0; c < dim; ++c) sums[c] += weight * v[base + t * dim + c];
        sums[dim] += weight;
      }
      for (std::int64_t c = 0; c < dim; ++c) out.push_back(static_cast<float>(sums[c] / sums[dim]));
    }
    return out;
  }

  Tensor keys;
  Tensor values;
};

KvCache filled(const KvOptions& options, std::int64_t tokens) {
  KvCache cache(options);
  Tokens(options, tokens).append_to(cache, 0, tokens);
  return cache;
}

Values attend(KvCache& cache, const Values& queries, double scale) {
  const std::int64_t dim = cache.options().head_dim;
  const Tensor out({std::ssize(queries) / dim, dim}, {}, DType::f32, Layout::padded);
  cache.attend(matrix(queries.data(), out.view.shape[0], dim), scale, out.view);
  return out.values();
}

Bytes saved(const KvCache& cache) {
  Bytes bytes(cache.saved_bytes());
  cache.save(bytes);
  return bytes;
}

TEST_CASE("attention on packed pages equals attention on their decoded values") {
  for (const Isa isa : available_isas()) {
    std::int64_t round = 0;
    for (const std::int64_t dim : {1, 7, 64, 80, 100, 160}) {
      for (const std::int64_t tokens : {1, 20, 256, 410}) {
        ++round;
        KvCache cache = filled({.kv_heads = 2,
                                .head_dim = dim,
                                .key_bits = round % 2 == 0 ? 4 : 1 + round / 2 % 8,
                                .value_bits = round % 3 == 0 ? 4 : 1 + round % 8,
                                .page_tokens = round % 5 < 2 ? 20 : 128,
                                .sink_tokens = round % 3,
                                .isa = isa},
                               tokens);
        const Values queries = gaussian(2 * (1 + round % 7) * dim, 3);
        const double scale = 1 / std::sqrt(dim);
        CAPTURE(name_of(isa), dim, tokens);
        CHECK(relative_error(attend(cache, queries, scale), Tokens(cache).attention(queries, scale),
                             {}) < 1e-4);
      }
    }
  }
}

TEST_CASE("the default codec keeps within 4.5 bits, at the error of a Gaussian's best table") {
  for (const std::int64_t dim : {64, 80, 100, 128}) {
    const KvOptions options = {.kv_heads = 1, .head_dim = dim};
    KvCache cache = filled(options, 1024);
    const Tokens exact(options, 1024);
    const Tokens decoded(cache);
    CAPTURE(dim);
    CHECK(8 * cache.bytes() <= 9 * 1024 * dim);
    CHECK(std::pow(relative_error(decoded.values.values(), exact.values.values(), {}), 2) < 0.0100);
    CHECK(std::pow(distance(decoded.keys.values(), exact.keys.values()), 2) <
          0.0145 * 1024 * static_cast<double>(dim));
    CHECK(read(decoded.keys.view.slice(1, 0, 1)) == read(exact.keys.view.slice(1, 0, 1)));
  }
}

TEST_CASE("how tokens arrive, and on which threads, makes no difference") {
  KvOptions options = {
      .kv_heads = 3, .head_dim = 80, .page_tokens = 32, .sink_tokens = 3, .threads = 1};
  KvCache at_once = filled(options, 400);
  const Tokens tokens(options, 400);
  const Values queries = gaussian(480, 4);
  ThreadExecutor executor;
  for (const std::int64_t stride : {1, 5, 80}) {
    KvCache cache(options);
    cache.set_threads(7, stride == 80 ? &executor : nullptr);
    for (std::int64_t first = 0; first < 400; first += stride)
      tokens.append_to(cache, first, stride);
    CHECK(bool(saved(cache) == saved(at_once)));
    CHECK(same_bits(attend(cache, queries, 0.1), attend(at_once, queries, 0.1)));
  }
  const Tensor keys({3, 32, 80}, {}, DType::f32, Layout::column_major);
  const Tensor values({3, 32, 80}, {}, DType::f32, Layout::spaced);
  for (const std::int64_t first : {1, 5, 368}) {
    at_once.read(first, keys.view, values.view);
    CHECK(same_bits(values.values(), read(Tokens(at_once).values.view.slice(1, first, 32))));
  }
  CHECK(read(keys.view.slice(1, 16, 16)) == read(tokens.keys.view.slice(1, 384, 16)));
}

TEST_CASE("truncating keeps the earlier tokens as they read") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 8, .page_tokens = 16, .sink_tokens = 2};
  for (const std::int64_t kept : {40, 35, 32, 20, 5, 1, 0}) {
    KvCache cache = filled(options, 40);
    const Tokens before(cache);
    cache.truncate(kept);
    CHECK(Tokens(cache).keys.values() == read(before.keys.view.slice(1, 0, kept)));
    Tokens(options, 40).append_to(cache, kept, 40 - kept);
    if (kept >= 32 || kept <= 2) CHECK(bool(saved(cache) == saved(filled(options, 40))));
  }
}

TEST_CASE("constant, tiny and huge tokens decode finite and close") {
  for (const float size : {0.0F, 1e-20F, 9e17F}) {
    for (const bool constant : {true, false}) {
      Values numbers(2048, size);
      for (std::size_t i = 0; !constant && i < numbers.size(); ++i)
        numbers[i] *= std::sin(static_cast<float>(i * i));
      KvCache cache({.kv_heads = 1, .head_dim = 64, .page_tokens = 32});
      cache.append(stack(numbers.data(), 1, 32, 64), stack(numbers.data(), 1, 32, 64));
      CAPTURE(size, constant);
      CHECK(relative_error(Tokens(cache).keys.values(), numbers, {}) < (constant ? 1e-3 : 0.12));
    }
  }
}

TEST_CASE("bad input and a lack of memory leave the cache unchanged") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 4, .page_tokens = 4};
  KvCache cache = filled(options, 6);
  const Bytes before = saved(cache);
  const Tokens more(options, 9);
  write(more.values.view.slice(0, 1, 1).slice(1, 8, 1), {0, 0, NAN, 0});
  check_error([&] { more.append_to(cache, 0, 9); }, {"values: element [1, 8, 2] is nan"});
  write(more.values.view.slice(0, 1, 1).slice(1, 8, 1), {0, 0, 1e30F, 0});
  check_error([&] { more.append_to(cache, 0, 9); }, {"below 1e+18"});
  check_error([&] { cache.append(more.keys.view.slice(0, 0, 1), more.values.view); },
              {"[2, tokens, 4]"});
  check_error([&] { cache.read(0, more.keys.view, more.values.view); },
              {"9 tokens from token 0", "6"});
  check_error([&] { cache.truncate(7); }, {"7 tokens"});
  check_error([&] { attend(cache, Values(12), 1); }, {"3 heads", "kv_heads"});
  check_error([&] { attend(cache, Values(8, 3e38F), 10); }, {"overflow"});
  check_error([&] { attend(cache, Values(8), NAN); }, {"scale is nan"});
  check_error([] { KvCache({.head_dim = 4}); }, {"kv_heads is 0"});
  check_error([] { KvCache({.kv_heads = 1, .head_dim = 4, .sink_tokens = 128}); },
              {"sink_tokens is 128"});
  KvCache empty(options);
  check_error([&] { attend(empty, Values(8), 1); }, {"empty"});
  for (std::int64_t allowed = 0; cache.tokens() == 6; ++allowed) {
    CHECK(bool(saved(cache) == before));
    try {
      with_allocation_limit(allowed, [&] { more.append_to(cache, 0, 8); });
    } catch (const std::exception&) {
      CHECK(cache.tokens() == 6);
    }
  }
}

TEST_CASE("a saved cache loads whole or not at all") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 6, .key_bits = 3, .page_tokens = 4};
  KvCache source = filled(options, 10);
  const Bytes bytes = saved(source);
  KvCache target = filled(options, 3);
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    check_error([&] { target.load(std::span(bytes).first(at)); }, {"cut short"},
                ErrorCode::corrupt);
    Bytes damaged = bytes;
    damaged[at] ^= std::byte{0x40};
    CHECK_THROWS_AS(target.load(damaged), Error);
  }
  CHECK(target.tokens() == 3);
  check_error([&] { KvCache({.kv_heads = 1, .head_dim = 6}).load(bytes); }, {"key_bits is 3"},
              ErrorCode::mismatch);
  target.load(bytes);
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

TEST_CASE("the cache works from C") {
  const ScratchFolder folder;
  const std::string path = folder.path / "cache";
  const auto handle =
      create(spanstep_kv_create, spanstep_kv_destroy, R"({"kv_heads": 1, "head_dim": 2})");
  spanstep_kv* kv = handle.get();
  Values numbers = {1, 2, 3, 4};
  Values out(4);
  const std::array views = {spanstep_stack(numbers.data(), SPANSTEP_F32, 1, 2, 2),
                            spanstep_matrix(out.data(), SPANSTEP_F32, 1, 2),
                            spanstep_stack(&out[0], SPANSTEP_F32, 1, 1, 2),
                            spanstep_stack(&out[2], SPANSTEP_F32, 1, 1, 2)};
  int64_t count = 0;
  ok(spanstep_kv_set_executor(kv, nullptr));
  ok(spanstep_kv_append(kv, &views[0], &views[0]));
  ok(spanstep_kv_save(kv, path.c_str()));
  ok(spanstep_kv_truncate(kv, 1));
  ok(spanstep_kv_bytes(kv, &count));
  CHECK(count == 16);
  ok(spanstep_kv_saved_bytes(kv, &count));
  Bytes bytes(count);
  ok(spanstep_kv_save_memory(kv, bytes.data(), count));
  ok(spanstep_kv_load(kv, path.c_str()));
  ok(spanstep_kv_attend(kv, &views[1], 1, &views[1]));
  CHECK(distance(out, {2, 3, 0, 0}) < 1e-6);
  ok(spanstep_kv_read(kv, 1, &views[2], &views[3]));
  CHECK(out == Values{3, 4, 3, 4});
  ok(spanstep_kv_load_memory(kv, bytes.data(), count));
  ok(spanstep_kv_tokens(kv, &count));
  CHECK(count == 1);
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
    }
  }
}

}  // namespace
}  // namespace test
