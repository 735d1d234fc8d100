// What quantizing does to the tokens, and to attention.
#include "kv/tokens.h"

namespace test {
namespace {

using namespace spanstep;

/// Of the last token's queries, against attention on the tokens as they were given.
double attention_error(const Tokens& exact, const Values& queries, double scale, bool observed) {
  KvCache cache(exact.options);
  if (observed) observe(cache, queries);
  exact.append_to(cache, 0, exact.keys.view.shape[1]);
  return squared_error(attend(cache, queries, scale), exact.attention(queries, 1, scale).out);
}

/// ggml's Q4_0 on tokens of 64, which may first be rotated by a Hadamard matrix.
Values through_q4_0(Values x, bool rotated) {
  const auto rotate = [&] {
    for (std::size_t gap = 1; rotated && gap < 64; gap *= 2) {
      for (std::size_t i = 0; i < x.size(); ++i) {
        if ((i & gap) != 0) continue;
        const float sum = (x[i] + x[i + gap]) * std::sqrt(0.5F);
        x[i + gap] = (x[i] - x[i + gap]) * std::sqrt(0.5F);
        x[i] = sum;
      }
    }
  };
  rotate();
  for (auto block = x.begin(); block != x.end(); block += 32) {
    const float step =
        *std::ranges::max_element(block, block + 32, {}, [](float v) { return std::abs(v); }) / -8;
    for (float& v : std::span(block, 32)) v = std::min(7.0F, std::round(v / step)) * step;
  }
  rotate();
  return x;
}

TEST_CASE("the default codec keeps within 4.6 bits, below the error of a Gaussian's best table") {
  for (const std::int64_t dim : {64, 80, 100, 128}) {
    const KvOptions options = {.kv_heads = 1, .head_dim = dim, .draft_tokens = 0};
    KvCache cache(options);
    const Tokens exact(options, 1024);
    exact.append_to(cache, 0, 512);
    const std::int64_t half = cache.bytes();
    exact.append_to(cache, 512, 512);
    const Tokens decoded(cache);
    CAPTURE(dim);
    CHECK(80 * (cache.bytes() - half) <= 46 * 1024 * dim);
    CHECK(squared_error(decoded.values.values(), exact.values.values()) < 0.0085);
    CHECK(std::pow(distance(decoded.keys.values(), exact.keys.values()), 2) <
          0.0125 * 1024 * static_cast<double>(dim));
    CHECK(decoded.run(0, 1) == exact.run(0, 1));
  }
}

TEST_CASE("every width is as good as Lloyd and Max's table, on every instruction set") {
  constexpr std::array kLloydMax = {0.3634,   0.1175,  0.03454, 0.009497,
                                    0.002505, 6.44e-4, 1.63e-4, 4.12e-5};
  for (const Isa isa : available_isas()) {
    for (std::int64_t bits = 1; bits <= 8; ++bits) {
      const KvOptions options = {.kv_heads = 1,
                                 .head_dim = 64,
                                 .key_bits = bits,
                                 .value_bits = bits,
                                 .isa = isa,
                                 .draft_tokens = 0};
      KvCache cache = filled(options, 128);
      // An error at right angles to the token is this much larger than the least.
      const double bound = kLloydMax[bits - 1] / (1 - kLloydMax[bits - 1]);
      CAPTURE(name_of(isa), bits);
      CHECK(squared_error(Tokens(cache).values.values(), Tokens(options, 128).values.values()) <
            bound);
    }
  }
}

TEST_CASE("observed queries protect a quiet channel that they magnify") {
  Values keys = fine_gaussian(1056 * 64, 1);
  Values queries = gaussian(32 * 64, 3, 0.125F);
  for (std::size_t i = 0; i < keys.size(); i += 64) keys[i] *= 0.01F;
  for (std::size_t i = 0; i < queries.size(); i += 64) queries[i] += 50;
  for (const Isa isa : available_isas()) {
    const Tokens exact({.kv_heads = 1, .head_dim = 64, .isa = isa}, 1056, keys,
                       fine_gaussian(1056 * 64, 2));
    CAPTURE(name_of(isa));
    CHECK(attention_error(exact, queries, 1, true) < 0.015);
    CHECK(attention_error(exact, queries, 1, false) > 0.05);
  }
}

TEST_CASE("feedback moves the keys' errors away from the queries, at any width and size") {
  for (const std::int64_t dim : {24, 80, 128}) {
    // The queries lie in four directions, none of them a channel.
    const Values directions = gaussian(4 * dim, 5);
    const Values mixes = gaussian(64 * 4, 6);
    Values queries(64 * dim);
    for (std::int64_t i = 0; i < 64 * dim * 4; ++i)
      queries[i / 4] += mixes[i / 4 / dim * 4 + i % 4] * directions[i % 4 * dim + i / 4 % dim];
    for (const std::int64_t bits : {1, 2, 4, 8}) {
      const KvOptions options = {
          .kv_heads = 1, .head_dim = dim, .key_bits = bits, .draft_tokens = 0};
      const Tokens exact(options, 128);
      const Values keys = exact.keys.values();
      std::array<double, 2> errors = {};
      for (const int observed : {0, 1}) {
        KvCache cache(options);
        if (observed == 1) observe(cache, queries, 64);
        exact.append_to(cache, 0, 128);
        const Values decoded = Tokens(cache).keys.values();
        for (std::int64_t row = 0; row < 128 * 4; ++row) {
          double miss = 0;
          for (std::int64_t c = 0, at = row / 4 * dim; c < dim; ++c, ++at)
            miss += directions[row % 4 * dim + c] * (decoded[at] - keys[at]);
          errors[observed] += miss * miss;
        }
      }
      CAPTURE(dim, bits);
      CHECK(errors[1] < (bits == 1 ? 1 : 0.6) * errors[0]);
    }
  }
}

TEST_CASE("sinks that are not first err less than under Q4_0, rotated or not") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 64, .draft_tokens = 0};
  for (const auto& [first, count] : {std::pair(99, 1), {0, 5}}) {
    for (std::uint64_t seed = 0; seed < 4; ++seed) {
      const Values offsets = gaussian(128, 10 + seed, 3);
      Values keys = fine_gaussian(256 * 64, 20 + seed);
      Values values = fine_gaussian(256 * 64, 30 + seed);
      for (std::int64_t i = 0; i < 256 * 64; ++i) {
        const bool sink = i / 64 >= first && i / 64 < first + count;
        keys[i] = sink ? 0.02F * keys[i] : keys[i] + offsets[i % 64];
        values[i] = sink ? 0.02F * values[i] : values[i] + offsets[64 + i % 64];
      }
      // The queries turn away from the other keys, so the sinks take about half of the attention.
      Values queries = gaussian(16 * 64, 40 + seed, 0.5F);
      for (std::size_t i = 0; i < queries.size(); ++i) queries[i] -= 0.075F * offsets[i % 64];
      const Tokens exact(options, 256, keys, values);
      const Values want = exact.attention(queries, 1, 0.125).out;
      const double ours = std::max(attention_error(exact, queries, 0.125, false),
                                   attention_error(exact, queries, 0.125, true));
      for (const bool rotated : {false, true}) {
        const Tokens rival(options, 256, through_q4_0(keys, rotated),
                           through_q4_0(values, rotated));
        CAPTURE(first, seed, rotated);
        CHECK(ours < 0.5 * squared_error(rival.attention(queries, 1, 0.125).out, want));
      }
    }
  }
}

TEST_CASE("a page's outlier is kept as it came in 16 bits") {
  for (const DType dtype : kDTypes) {
    const KvOptions options = {.kv_heads = 1, .head_dim = 64};
    const Tokens given(options, 160);
    const Tensor keys({1, 160, 64}, given.keys.values(), dtype);
    const Tensor values({1, 160, 64}, given.values.values(), dtype);
    Values sink = fine_gaussian(64, 7);
    for (float& x : sink) x *= 0.03F;
    write(keys.view.slice(1, 99, 1), sink);
    write(values.view.slice(1, 99, 1), sink);
    KvCache cache(options);
    cache.append(keys.view, values.view);
    const Values want = Tokens(options, 160, keys.values(), values.values()).run(99, 1);
    CHECK(relative_error(Tokens(cache).run(99, 1), want, {}) <= (dtype == DType::f32 ? 5e-4 : 0));
  }
}

TEST_CASE("constant, tiny and huge tokens decode finite and close") {
  for (const float size : {0.0F, 1e-33F, 1e-20F, 9e17F}) {
    for (const int kind : {0, 1, 2, 3}) {
      const bool constant = kind % 2 == 0;
      Values numbers(2048, size);
      for (std::size_t i = 0; !constant && i < numbers.size(); ++i)
        numbers[i] *= std::sin(static_cast<float>(i * i));
      KvCache cache({.kv_heads = 1, .head_dim = 64, .page_tokens = 32, .draft_tokens = 0});
      if (kind >= 2) observe(cache, gaussian(64 * 100, 3, std::min(size, 1e14F)));
      cache.append(stack(numbers.data(), 1, 32, 64), stack(numbers.data(), 1, 32, 64));
      CAPTURE(size, kind);
      CHECK(relative_error(Tokens(cache).keys.values(), numbers, {}) < (constant ? 1e-3 : 0.12));
    }
  }
}

TEST_CASE("what 16 bits cannot hold comes out saturated, not infinite") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 64};
  for (const float size : {65504.0F, 1e6F}) {
    Values numbers = gaussian(200 * 64, 1);
    for (std::size_t i = 0; i < numbers.size(); ++i)
      numbers[i] = i / 64 % 2 == 0 ? size : numbers[i];
    KvCache cache(options);
    Tokens(options, 200, numbers, Values(numbers.size(), -size)).append_to(cache, 0, 200);
    const Tensor keys({1, 200, 64}, {}, DType::f16);
    const Tensor values({1, 200, 64}, {}, DType::f16);
    cache.read(0, keys.view, values.view);
    CHECK(std::ranges::max(keys.values()) == 65504);
    CHECK(all_finite(keys.values()));
    CHECK(std::ranges::min(values.values()) == -65504);
    const Tensor both({1, 64}, {}, DType::f16);
    cache.attend(both.view, 1, both.view);
    CHECK(std::ranges::min(both.values()) == -65504);
  }
}

}  // namespace
}  // namespace test
