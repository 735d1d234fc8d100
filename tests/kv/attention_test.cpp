#include "kv/tokens.h"
#include "support/allocations.h"
#include "support/executors.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("attention on packed pages equals attention on their decoded values") {
  for (const Isa isa : available_isas()) {
    std::int64_t round = 0;
    for (const std::int64_t dim : {1, 7, 64, 80, 100, 160}) {
      for (const std::int64_t tokens : {1, 20, 170, 410}) {
        ++round;
        KvCache cache = filled({.kv_heads = 2,
                                .head_dim = dim,
                                .key_bits = round % 2 == 0 ? 4 : 1 + round / 2 % 8,
                                .value_bits = round % 3 == 0 ? 4 : 1 + round % 8,
                                .page_tokens = round % 5 < 2 ? 20 : 128,
                                .sink_tokens = round % 3,
                                .isa = isa,
                                .value_dim = round % 7 < 2 ? 3 + 2 * round : 0,
                                .open_dtype = kDTypes[round % 3],
                                .faint_share = 0},
                               tokens);
        const Values queries = gaussian(2 * (1 + round % 7) * dim, 3);
        const double scale = 1 / std::sqrt(dim);
        CAPTURE(name_of(isa), dim, tokens);
        CHECK(relative_error(attend(cache, queries, scale),
                             Tokens(cache).attention(queries, 1, scale).out,
                             {}) < rounding_of(cache.options()));
      }
    }
  }
}

TEST_CASE("every width attends through long pages, even where its sums would pass 32 bits") {
  for (std::int64_t bits = 1; bits <= 8; ++bits) {
    // Two tokens, each repeated, so that flat attention on the first adds up equal codes.
    const Values two = gaussian(2 * 136, 2);
    Values values(301 * 136);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = two[i % 136 + (i < 200 * 136 ? 0 : 136)];
    const Values keys = gaussian(301 * 136, 1);
    Values queries = gaussian(5 * 136, 3);
    std::fill_n(queries.begin(), 136, 0.0F);
    for (const Isa isa : available_isas()) {
      const KvOptions options = {.kv_heads = 1,
                                 .head_dim = 136,
                                 .key_bits = bits,
                                 .value_bits = bits,
                                 .page_tokens = 301,
                                 .sink_tokens = 0,
                                 .isa = isa,
                                 .draft_tokens = 0,
                                 .faint_share = 0};
      KvCache cache(options);
      Tokens(options, 301, keys, values).append_to(cache, 0, 301);
      const Tensor both({5, 136}, queries);
      cache.attend_part(both.view, 0.1, 0, 270, both.view, {});
      CAPTURE(name_of(isa), bits);
      CHECK(relative_error(both.values(), Tokens(cache).attention(queries, 1, 0.1, 0, 270).out,
                           {}) < rounding_of(options));
    }
  }
}

TEST_CASE("many queries are causal, with any window and cap") {
  struct Case {
    std::int64_t group, n, window;
    double cap;
  };
  // From a part of one batch of queries to several blocks.
  for (const auto [group, n, window, cap] : {Case{2, 5, 0, 0},
                                             {1, 40, 30, 2},
                                             {1, 1, 1, 0},
                                             {3, 50, 70, 0},
                                             {1, 290, 9, 1.5},
                                             {2, 150, 0, 50}}) {
    for (const Isa isa : available_isas()) {
      KvCache cache = filled(precise({.kv_heads = 1,
                                      .head_dim = 24,
                                      .page_tokens = 20,
                                      .sink_tokens = 3,
                                      .isa = isa,
                                      .value_dim = 18,
                                      .window_tokens = window,
                                      .soft_cap = cap}),
                             290);
      const Values queries = gaussian(group * n * 24, 3);
      CAPTURE(name_of(isa), group, n, window, cap);
      CHECK(relative_error(attend(cache, queries, 0.3, n),
                           Tokens(cache).attention(queries, n, 0.3).out, {}) < 1e-4);
    }
  }
}

TEST_CASE("a prompt at a model's sizes gives the same bits on any threads, from any layout") {
  KvCache cache = filled({.kv_heads = 2, .head_dim = 128, .threads = 1}, 1400);
  const Values queries = gaussian(8 * 80 * 128, 3);
  const Values all = attend(cache, queries, 0.09, 80);
  ShuffledExecutor executor;
  cache.set_threads(0, &executor);
  for (const Layout layout : {Layout::column_major, Layout::stack_innermost}) {
    const Tensor both({8, 80, 128}, queries, DType::f32, layout);
    cache.attend(both.view, 0.09, both.view);
    CHECK(same_bits(both.values(), all));
  }
  CHECK(executor.phases > 0);
  const auto last = [](const Values& numbers) {
    return read(stack(numbers.data(), 8, 80, 128).slice(1, 79, 1));
  };
  CHECK(relative_error(last(all), Tokens(cache).attention(last(queries), 1, 0.09).out, {}) <
        rounding_of(cache.options()));
}

TEST_CASE("parts of the tokens merge by their log-sum-exps") {
  KvCache cache =
      filled(precise({.kv_heads = 2, .head_dim = 16, .page_tokens = 16, .soft_cap = 5}), 200);
  const Tokens decoded(cache);
  for (const std::int64_t n : {1, 30}) {
    const Values numbers = gaussian(4 * n * 16, 3);
    const Tensor queries(query_shape(4 * n, n, 16), numbers);
    const Tensor out(query_shape(4 * n, n, 16));
    const Tensor sums(n == 1 ? Shape{4} : Shape{4, n}, {}, DType::f32, Layout::spaced);
    const Attended whole = decoded.attention(numbers, n, 0.25);
    Values merged(numbers.size());
    for (const auto& [first, end] : {std::pair(0, 37), {37, 37}, {37, 190}, {190, 200}}) {
      cache.attend_part(queries.view, 0.25, first, end - first, out.view, sums.view);
      const Attended want = decoded.attention(numbers, n, 0.25, first, end);
      const Attended got = {out.values(), sums.values()};
      CHECK(distance(got.out, want.out) <= 1e-4 * distance(want.out, Values(numbers.size())));
      for (std::int64_t row = 0; row < 4 * n; ++row) {
        const float sum = got.log_sum_exp[row];
        CHECK((sum == want.log_sum_exp[row] || std::abs(sum - want.log_sum_exp[row]) < 1e-4));
        for (std::int64_t i = 16 * row; i < 16 * (row + 1); ++i)
          merged[i] += got.out[i] * std::exp(sum - whole.log_sum_exp[row]);
      }
    }
    CHECK(relative_error(merged, whole.out, {}) < 1e-4);
  }
}

TEST_CASE("a window bounds the memory, and keeps what its queries and drafts need") {
  KvOptions options = precise(
      {.kv_heads = 1, .head_dim = 16, .page_tokens = 16, .sink_tokens = 2, .draft_tokens = 8});
  KvCache unbounded = filled(options, 3000);
  Tokens decoded(unbounded);
  decoded.options.window_tokens = options.window_tokens = 50;
  KvCache cache(options);
  const Tokens tokens(options, 3000);
  std::array<std::int64_t, 2> most = {};
  for (std::int64_t t = 0; t < 2900; ++t) {
    tokens.append_to(cache, t, 1);
    if (t % 7 == 0 && t > 8) {
      cache.truncate(t - 7);
      tokens.append_to(cache, t - 7, 8);
    }
    most[t / 1450] = std::max(most[t / 1450], cache.allocated_bytes());
  }
  CHECK(most[1] <= most[0]);
  CHECK(most[1] < unbounded.bytes() / 4);

  tokens.append_to(cache, 2900, 100);
  const Values queries = gaussian(200 * 16, 3);
  CHECK(relative_error(attend(cache, queries, 0.25, 100), decoded.attention(queries, 100, 0.25).out,
                       {}) < 1e-4);
  check_error([&] { attend(cache, queries, 0.25, 200); }, {"token 2751", "window_tokens"});
  check_error([&] { Tokens{cache}; }, {"read", "token 2", "window_tokens"});
  check_error([&] { cache.truncate(2870); }, {"truncate", "window_tokens"});
  cache.truncate(2900);

  KvCache copy(options);
  copy.load(saved(cache));
  CHECK(same_bits(attend(copy, queries, 0.25), attend(cache, queries, 0.25)));
  check_error([&] { unbounded.load(saved(cache)); }, {"window_tokens"}, ErrorCode::mismatch);
  cache.truncate(2);
  tokens.append_to(cache, 2, 60);
  CHECK(bool(saved(cache) == saved([&] {
               KvCache fresh(options);
               tokens.append_to(fresh, 0, 62);
               return fresh;
             }())));
}

TEST_CASE("scores that overflow are refused, and write nothing") {
  const std::int64_t page_tokens = GENERATE(128, 4);  // The page is open, or closed.
  for (const double cap : {0, 30}) {
    for (const float size : {3e38F, -3e38F}) {
      KvCache cache({.kv_heads = 1,
                     .head_dim = 4,
                     .page_tokens = page_tokens,
                     .sink_tokens = 0,
                     .draft_tokens = 0,
                     .soft_cap = cap});
      const Tensor tokens({1, 4, 4}, {1, 1, 1, 1, -1, -1, -1, -1, 2, 2, 2, 2, -2, -2, -2, -2});
      cache.append(tokens.view, tokens.view);
      const Tensor out({2, 4}, Values(8, 7));
      const Tensor queries({2, 4}, {1, 1, 1, 1, size, size, size, size});
      check_error([&] { cache.attend(queries.view, 1, out.view); }, {"overflow"});
      CHECK(out.values() == Values(8, 7));
    }
  }
}

TEST_CASE(
    "a step of decoding allocates nothing once the open page has grown, unless it closes a page") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 64, .threads = 1};
  KvCache cache = filled(options, 300);
  const Tokens tokens(options, 1);
  const Tensor queries({8, 64}, gaussian(512, 3));
  const auto step = [&] {
    cache.observe(queries.view);
    tokens.append_to(cache, 0, 1);
    cache.attend(queries.view, 0.125, queries.view);
  };
  for (int i = 0; i < 128; ++i) step();
  int allocating = 0;
  for (int i = 0; i < 256; ++i) allocating += count_allocations(step) > 0 ? 1 : 0;
  CHECK(allocating == 2);
}

}  // namespace
}  // namespace test
