// Masks and erasure, which an engine needs when its sequences are not plain lists of tokens.
#include <random>

#include "kv/tokens.h"
#include "support/c_api.h"

namespace test {
namespace {

using namespace spanstep;

constexpr double kRangeScale = 0.2;

/// The definition, for each token's queries over that token's range.
Attended attention_within(const Tokens& held, const Tensor& queries,
                          const std::vector<KvRange>& ranges) {
  const std::int64_t heads = queries.view.shape[0];
  const std::int64_t count = std::ssize(ranges);
  const Tensor out({heads, count, value_dim(held.options)});
  const Tensor sums({heads, count});
  for (std::int64_t i = 0; i < count; ++i) {
    const Attended one = held.attention(read(queries.view.slice(1, i, 1)), 1, kRangeScale,
                                        ranges[i].first, ranges[i].end);
    write(out.view.slice(1, i, 1), one.out);
    write(sums.view.slice(1, i, 1), one.log_sum_exp);
  }
  return {out.values(), sums.values()};
}

void check_close(const Tensor& out, const Tensor& sums, const Attended& want) {
  CHECK(relative_error(out.values(), want.out, {}) < 1e-3);
  const Values got = sums.values();
  for (std::size_t i = 0; i < got.size(); ++i)
    REQUIRE((got[i] == want.log_sum_exp[i] || std::abs(got[i] - want.log_sum_exp[i]) < 1e-2));
}

TEST_CASE("C has the ranges too") {
  const auto cache =
      create(spanstep_kv_create, spanstep_kv_destroy, R"({"kv_heads": 1, "head_dim": 1})");
  Values zeros(3);
  Values values = {1, 2, 6};
  Values out(3);
  const auto view = [](Values& all) { return spanstep_stack(all.data(), SPANSTEP_F32, 1, 3, 1); };
  const std::array views = {view(zeros), view(values), view(out)};
  const spanstep_view* flat = views.data();
  std::array<spanstep_kv_range, 3> ranges = {{{0, 3}, {1, 3}, {1, 3}}};
  ok(spanstep_kv_extend_within(cache.get(), flat, flat, &views[1], 1, ranges.data(), &views[2],
                               nullptr));
  CHECK(out == Values{1, 2, 4});
  ok(spanstep_kv_erase(cache.get(), {1, 2}));
  refused(spanstep_kv_attend_within(cache.get(), flat, 1, ranges.data(), &views[2], nullptr),
          "up to 3");
  refused(spanstep_kv_attend_within(cache.get(), flat, 1, nullptr, &views[2], nullptr),
          "ranges is a null");
  ranges = {{{0, 2}, {1, 2}, {0, 0}}};
  ok(spanstep_kv_attend_within(cache.get(), flat, 1, ranges.data(), &views[2], nullptr));
  CHECK(out == Values{3.5, 6, 0});
}

TEST_CASE("attend_within gives each token its own range, in any order") {
  const KvOptions options =
      precise({.kv_heads = 2, .head_dim = 16, .page_tokens = 16, .draft_tokens = 3});
  KvCache cache = filled(options, 70);
  std::mt19937 random(1);
  std::uniform_int_distribution<std::int64_t> token(0, 70);
  // More tokens than the cache has, and more rows than a block has.
  std::vector<KvRange> ranges = {{0, 70}, {0, 1}, {1, 70}, {5, 5}, {69, 70}};
  while (ranges.size() < 100) {
    const auto [first, end] = std::minmax({token(random), token(random)});
    ranges.push_back({first, end});
  }
  const Tensor queries({6, 100, 16}, gaussian(6 * 100 * 16, 2));
  const Tensor out({6, 100, 16});
  const Tensor sums({6, 100});
  cache.attend_within(queries.view, kRangeScale, ranges, out.view, sums.view);
  check_close(out, sums, attention_within(Tokens(cache), queries, ranges));
}

TEST_CASE("extend_within is extend under a mask") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 16, .page_tokens = 16, .draft_tokens = 3};
  constexpr std::int64_t kCount = 90;
  const Tokens tokens(options, kCount);
  const Tensor queries({2, kCount, 16}, gaussian(2 * kCount * 16, 2));
  const Tensor out({2, kCount, 16});
  const Tensor sums({2, kCount}, {}, DType::f32, Layout::padded);
  // Chunks of 40 tokens. The causal order cuts the ends.
  std::vector<KvRange> ranges;
  for (std::int64_t t = 0; t < kCount; ++t) ranges.push_back({t - t % 40, kCount});
  KvCache cache(options);
  cache.extend_within(queries.view, tokens.keys.view, tokens.values.view, kRangeScale, ranges,
                      out.view, sums.view);
  CHECK(sums.fences_intact());

  KvCache stepwise(options);
  const Tensor want({2, kCount, 16});
  const Tensor want_sums({2, kCount});
  for (std::int64_t t = 0; t < kCount; ++t) {
    const auto at = [&](const Tensor& all) { return all.view.slice(1, t, 1); };
    stepwise.observe(at(queries));
    tokens.append_to(stepwise, t, 1);
    stepwise.attend_part(at(queries), kRangeScale, ranges[t].first, t % 40 + 1, at(want),
                         at(want_sums));
  }
  check_close(out, sums, {want.values(), want_sums.values()});
}

TEST_CASE("erase keeps every other token as it was, and the cache goes on") {
  const std::int64_t bits = GENERATE(1, 3, 4, 7, 8);
  const KvOptions options = {.kv_heads = 2,
                             .head_dim = 12,
                             .key_bits = bits,
                             .value_bits = bits,
                             .page_tokens = 24,
                             .sink_tokens = bits % 3,
                             .value_dim = 20,
                             .draft_tokens = 5,
                             .faint_share = 0};
  KvCache cache = filled(options, 150);
  const KvCache untouched = cache.fork();
  const Bytes original = saved(cache);
  std::mt19937 random(bits);
  for (int round = 0; round < 200; ++round) {
    const Tokens before(cache);
    const auto pick = [&] {
      return std::uniform_int_distribution(options.sink_tokens, cache.tokens())(random);
    };
    const auto [first, end] = std::minmax({pick(), pick()});
    const std::int64_t after = cache.tokens() - end;
    cache.erase({first, end});
    REQUIRE(cache.tokens() == first + after);
    const Tokens now(cache);
    REQUIRE(same_bits(now.run(0, first), before.run(0, first)));
    REQUIRE(same_bits(now.run(first, after), before.run(end, after)));

    cache.load(saved(cache));
    Tokens(options, 30, round).append_to(cache, 0, 30);
    const Values queries = gaussian(2 * 12, round);
    REQUIRE(relative_error(attend(cache, queries, kRangeScale),
                           Tokens(cache).attention(queries, 1, kRangeScale).out,
                           {}) < std::max(1e-3, rounding_of(options)));
  }
  CHECK(saved(untouched) == original);
}

TEST_CASE("erase frees the pages that it empties") {
  KvCache cache = filled({.kv_heads = 2, .head_dim = 32}, 10000);
  const std::int64_t before = cache.allocated_bytes();
  cache.erase({100, 9100});
  CHECK(cache.allocated_bytes() < before / 4);
}

TEST_CASE("bad ranges are refused, and change nothing") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 8};
  KvCache cache = filled(options, 10);
  const Bytes before = saved(cache);
  const Tensor x({1, 1, 8});
  const auto attend_in = [&](const std::vector<KvRange>& ranges) {
    return [&, ranges] { cache.attend_within(x.view, 1, ranges, x.view, {}); };
  };
  check_error(attend_in({{0, 11}}), {"up to 11", "10 tokens"});
  check_error(attend_in({{-1, 3}}), {"token -1"});
  check_error(attend_in({{4, 3}}), {"token 4"});
  check_error(attend_in({}), {"ranges: there are 0"});
  const std::array<KvRange, 1> past = {{{0, 12}}};
  check_error([&] { cache.extend_within(x.view, x.view, x.view, 1, past, x.view, {}); },
              {"11 tokens"});
  check_error([&] { cache.erase({0, 2}); }, {"token 0 is a sink"});
  check_error([&] { cache.erase({5, 11}); }, {"10 tokens"});
  CHECK(saved(cache) == before);

  KvCache windowed = filled({.kv_heads = 1, .head_dim = 8, .window_tokens = 8}, 400);
  windowed.append(x.view, x.view);
  check_error([&] { windowed.erase({390, 395}); }, {"window_tokens"});
  const std::array<KvRange, 1> dropped = {{{5, 6}}};
  check_error([&] { windowed.attend_within(x.view, 1, dropped, x.view, {}); }, {"dropped"});
}

}  // namespace
}  // namespace test
