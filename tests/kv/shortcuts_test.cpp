// The two ways in which attention saves work: products of bytes, and faint pages.
#include "exec/cpu.h"
#include "kv/attention.h"
#include "kv/tokens.h"
#include "support/executors.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("products of bytes have the same bits with the CPU's dot product and without it") {
  for (const Isa isa : available_isas()) {
    if (!internal::has_dot_product(isa)) continue;
    for (std::int64_t rows = 1; rows <= 15; ++rows) {
      const std::int64_t dim = std::array{64, 128, 80, 7, 136}[rows % 5];
      const KvOptions options = {.kv_heads = 1,
                                 .head_dim = dim,
                                 .key_bits = 1 + rows % 4,
                                 .value_bits = 1 + rows / 2 % 4,
                                 .page_tokens = rows % 3 == 0 ? 141 : 128,
                                 .isa = isa};
      internal::KvLayer layer(options);
      const Tokens tokens(options, 330);
      layer.append({tokens.keys.view, tokens.values.view});
      const Tensor queries({rows, 1, dim}, gaussian(rows * dim, 3));
      const auto outputs = [&](bool has_dot_product) {
        const Tensor out({rows, 1, dim});
        layer.format.has_dot_product = has_dot_product;
        internal::kv::attend(layer, {queries.view, 0.1, out.view}, internal::kv::Retention::keep);
        return out.values();
      };
      CAPTURE(name_of(isa), rows);
      CHECK(same_bits(outputs(true), outputs(false)));
    }
  }
}

TEST_CASE("products of bytes do not saturate where every term has the same sign") {
  // With one bit, every level is the largest. A query that is a decoded key lines up with its
  // codes, and equal values under flat weights do the same.
  for (const Isa isa : available_isas()) {
    const KvOptions options = {.kv_heads = 1,
                               .head_dim = 64,
                               .key_bits = 1,
                               .value_bits = 1,
                               .sink_tokens = 0,
                               .isa = isa,
                               .draft_tokens = 0,
                               .faint_share = 0};
    const Values two = gaussian(128, 2);
    Values numbers(128 * 64);
    for (std::size_t i = 0; i < numbers.size(); ++i)
      numbers[i] = two[i % 64] * (i < 64 * 64 ? 1.0F : -1.0F);
    KvCache cache(options);
    Tokens(options, 128, numbers, numbers).append_to(cache, 0, 128);
    const Tokens decoded(cache);
    const Values key = read(decoded.keys.view.slice(1, 5, 1));
    for (const double scale : {0.02, -0.02, 1.0}) {
      const Tensor query({1, 64}, key);
      const Tensor out({1, 64});
      const Tensor sum({1});
      cache.attend(
          {.queries = query.view, .scale = scale, .out = out.view, .log_sum_exp = sum.view});
      const Attended want = decoded.attention(key, 1, scale);
      CAPTURE(name_of(isa), scale);
      CHECK(relative_error(out.values(), want.out, {}) < 0.03);
      CHECK(relative_error(sum.values(), want.log_sum_exp, {}) < 0.01);
    }
  }
}

/// Channel 0 of a key is its score. The sink has the score 0, and the weight 1.
struct Scored {
  Scored(const KvOptions& given, const Values& scores)
      : options(given),
        tokens(options, std::ssize(scores), gaussian(16 * std::ssize(scores), 1, 0.01F),
               gaussian(16 * std::ssize(scores), 2)) {
    write(tokens.keys.view.slice(2, 0, 1), scores);
    query[0] = 1;
  }

  [[nodiscard]] Attended attend(std::optional<double> share) const {
    KvOptions own = options;
    own.faint_share = share;
    KvCache cache(own);
    tokens.append_to(cache, 0, tokens.keys.view.shape[1]);
    const Tensor both({1, 16}, query);
    const Tensor sum({1});
    cache.attend({.queries = both.view, .out = both.view, .log_sum_exp = sum.view});
    return {both.values(), sum.values()};
  }

  KvOptions options;
  Tokens tokens;
  Values query = Values(16);
};

TEST_CASE("at any length, pages count as faint only while all of them stay within the share") {
  const std::int64_t bits = GENERATE(2, 4, 8);
  const std::int64_t pages = GENERATE(3, 300);
  const double share = std::min(0.125, std::ldexp(1, static_cast<int>(-bits))) *
                       std::min(1.0, static_cast<double>(16 * pages - 1) / 4096);
  for (const double total : {0.8 * share, 1.3 * share}) {
    Values scores(16 * pages,
                  static_cast<float>(std::log(total / static_cast<double>(16 * pages - 1))));
    scores[0] = 0;
    const Scored text({.kv_heads = 1,
                       .head_dim = 16,
                       .key_bits = 8,
                       .value_bits = bits,
                       .page_tokens = 16,
                       .draft_tokens = 0},
                      scores);
    const Attended by_default = text.attend({});
    const Attended without = text.attend(0);
    CAPTURE(bits, pages, total);
    CHECK(same_bits(by_default.out, without.out) == (total > share));
    CHECK(same_bits(by_default.log_sum_exp, without.log_sum_exp));
  }
}

TEST_CASE("a faint page gives the mean of its values") {
  Values scores(1024, -12);
  scores[0] = 0;
  Scored text({.kv_heads = 1, .head_dim = 16, .draft_tokens = 0}, scores);
  Values values = text.tokens.values.values();
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = i < 16 ? 0 : 5 + values[i];
  write(text.tokens.values.view, values);
  CHECK(relative_error(text.attend({}).out, text.tokens.attention(text.query, 1, 1).out, {}) <
        0.01);
}

TEST_CASE("a token that stands out is found in any page, however faint the rest of it is") {
  for (const std::int64_t place : {1, 127, 128, 2000, 3967}) {
    Values scores(4096, -14);
    scores[0] = scores[place] = 0;
    scores[place ^ 2] = -0.5F;  // A second one, as the first may be the page's outlier.
    const Scored text({.kv_heads = 1, .head_dim = 16, .key_bits = 8, .value_bits = 8}, scores);
    CHECK(relative_error(text.attend(0.125).out, text.tokens.attention(text.query, 1, 1).out, {}) <
          0.05);
  }
}

TEST_CASE("which pages are faint depends neither on threads nor on a call's other queries") {
  const KvOptions options = {
      .kv_heads = 1, .head_dim = 32, .page_tokens = 16, .threads = 1, .faint_share = 1};
  KvCache cache = filled(options, 4200);
  const Values queries = gaussian(300 * 32, 3);
  const Values together = attend(cache, queries, 0.5);
  KvOptions off = options;
  off.faint_share = 0;
  KvCache whole = filled(off, 4200);
  CHECK(relative_error(together, attend(whole, queries, 0.5), {}) > 1e-4);

  ShuffledExecutor executor;
  cache.set_threads(0, &executor);
  CHECK(same_bits(attend(cache, queries, 0.5), together));
  Values alone;
  for (auto query = queries.begin(); query != queries.end(); query += 32)
    std::ranges::copy(attend(cache, {query, query + 32}, 0.5), std::back_inserter(alone));
  CHECK(relative_error(alone, together, {}) < 1e-5);
}

TEST_CASE("a share outside 0 to 1 is refused") {
  for (const double share : {-0.1, 1.5, double{NAN}})
    check_error([&] { KvCache({.kv_heads = 1, .head_dim = 4, .faint_share = share}); },
                {"faint_share"});
}

}  // namespace
}  // namespace test
