// `extend`, against the three calls made token by token.
#include "kv/tokens.h"
#include "support/allocations.h"
#include "support/c_api.h"
#include "support/executors.h"

namespace test {
namespace {

using namespace spanstep;

constexpr double kScale = 0.2;

/// The queries, keys and values of some tokens, and room for their outputs.
struct Text {
  Text(const KvOptions& options, std::int64_t group, std::int64_t count, std::uint64_t seed = 1)
      : tokens(options, count, seed),
        queries({group * options.kv_heads, count, options.head_dim},
                gaussian(group * options.kv_heads * count * options.head_dim, seed + 50)),
        out({group * options.kv_heads, count, value_dim(options)}) {}

  void extend(KvCache& cache, std::int64_t first, std::int64_t count) const {
    const auto part = [&](const Tensor& all) { return all.view.slice(1, first, count); };
    cache.extend(part(queries), part(tokens.keys), part(tokens.values), kScale, part(out));
  }

  void three_calls(KvCache& cache, std::int64_t first, std::int64_t count) const {
    cache.observe(queries.view.slice(1, first, count));
    tokens.append_to(cache, first, count);
    cache.attend(queries.view.slice(1, first, count), kScale, out.view.slice(1, first, count));
  }

  /// Gives all the outputs.
  Values token_by_token(KvCache& cache, std::int64_t first = 0) const {
    for (std::int64_t t = first; t < out.view.shape[1]; ++t) three_calls(cache, t, 1);
    return take_outputs();
  }

  [[nodiscard]] Values take_outputs() const {
    Values all = out.values();
    write(out.view, Values(all.size()));
    return all;
  }

  Tokens tokens;
  Tensor queries;
  Tensor out;
};

TEST_CASE("a prompt's queries see their nearest tokens unquantized") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 32};
  const Text text(options, 1, 200);
  // Each query matches its own key, and so attends mostly to its own token.
  Values keys = text.queries.values();
  for (float& key : keys) key *= 2;
  write(text.tokens.keys.view, keys);
  const Values exact = text.tokens.attention(text.queries.values(), 200, kScale).out;
  const auto error_of_first_page = [&] {
    return relative_error(read(text.out.view.slice(1, 0, 128)),
                          read(stack(exact.data(), 1, 128, 32)), {});
  };
  KvCache cache(options);
  text.extend(cache, 0, 200);
  CHECK(error_of_first_page() < 1e-6);
  cache.truncate(0);
  text.three_calls(cache, 0, 200);
  CHECK(error_of_first_page() > 0.05);
}

TEST_CASE("calls of any length give the outputs and the cache that single tokens give") {
  const KvOptions small = {.kv_heads = 2,
                           .head_dim = 24,
                           .page_tokens = 16,
                           .sink_tokens = 3,
                           .threads = 1,
                           .value_dim = 18,
                           .draft_tokens = 5};
  std::vector<KvOptions> kinds(7, small);
  kinds[1].open_dtype = DType::f16;
  kinds[1].soft_cap = 2;
  kinds[2].window_tokens = 30;
  kinds[3].window_tokens = 4;
  kinds[3].open_dtype = DType::bf16;
  kinds[4].draft_tokens = 40;
  kinds[5].page_tokens = 1;
  kinds[5].sink_tokens = kinds[5].draft_tokens = 0;
  kinds[6].isa = Isa::baseline;
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    const Text text(kinds[kind], 3, 100);
    KvCache single(kinds[kind]);
    const Values want = text.token_by_token(single);
    for (const std::int64_t length : {1, 7, 16, 99}) {
      KvCache cache(kinds[kind]);
      // The last token comes alone, as a window keeps all that the last call saw.
      for (std::int64_t first = 0; first < 99; first += length)
        text.extend(cache, first, std::min(length, 99 - first));
      text.extend(cache, 99, 1);
      CAPTURE(kind, length);
      CHECK(relative_error(text.take_outputs(), want, {}) < (length == 1 ? 1e-30 : 1e-6));
      CHECK(bool(saved(cache) == saved(single)));
    }
  }
}

TEST_CASE(
    "a long prompt at a model's sizes is as single tokens, with the same bits on any threads") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 128, .threads = 1};
  const Text text(options, 4, 1100);  // Enough for the statistics to fade.
  KvCache single(options);
  const Values want = text.token_by_token(single);
  KvCache cache(options);
  text.extend(cache, 0, 1100);
  const Values got = text.take_outputs();
  CHECK(relative_error(got, want, {}) < 1e-6);
  CHECK(bool(saved(cache) == saved(single)));
  // The prompt's scratch is gone.
  CHECK(cache.allocated_bytes() <= single.allocated_bytes());

  ShuffledExecutor executor;
  cache.truncate(0);
  cache.set_threads(0, &executor);
  text.extend(cache, 0, 1100);
  CHECK(same_bits(text.take_outputs(), got));
  CHECK(executor.phases > 0);
}

TEST_CASE("a cache that was cut, forked, or saved with a longer open page extends as any other") {
  KvOptions options = {.kv_heads = 2, .head_dim = 16, .page_tokens = 16, .draft_tokens = 60};
  const Bytes long_open_page = saved(filled(options, 70));
  options.draft_tokens = 4;
  const Text text(options, 2, 60, 7);
  for (const std::int64_t kept : {70, 21, 1}) {
    KvCache parent = filled(options, 70);
    kept == 70 ? parent.load(long_open_page) : parent.truncate(kept);
    KvCache fork = parent.fork();
    text.extend(fork, 0, 60);
    const Values got = text.take_outputs();
    CAPTURE(kept);
    CHECK(relative_error(got, text.token_by_token(parent), {}) < 1e-6);
    CHECK(bool(saved(fork) == saved(parent)));
  }
}

TEST_CASE("with a window, a whole call can be taken back, and the next frees the prompt's pages") {
  const KvOptions options = {
      .kv_heads = 1, .head_dim = 16, .page_tokens = 16, .draft_tokens = 4, .window_tokens = 20};
  const Text text(options, 1, 401);
  KvCache cache(options);
  text.extend(cache, 0, 100);
  text.extend(cache, 100, 300);
  KvCache back = cache.fork();
  back.truncate(100);
  const std::int64_t after_prompt = cache.bytes();
  text.extend(cache, 400, 1);
  CHECK(cache.bytes() < after_prompt / 3);
  CHECK(back.tokens() == 100);
}

TEST_CASE("the outputs may replace any input, in any layout and type") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 16, .page_tokens = 16, .draft_tokens = 4};
  for (const std::int64_t count : {3, 50}) {
    for (std::size_t round = 0; round < kLayouts.size(); ++round) {
      const auto input = [&](std::uint64_t seed) {
        return Tensor({2, count, 16}, gaussian(32 * count, seed), kDTypes[round / 2],
                      kLayouts[round]);
      };
      const std::array inputs = {input(1), input(2), input(3)};
      const Tensor apart({2, count, 16}, {}, kDTypes[round / 2]);
      const Tensor& in_place = inputs[round % 3];
      KvCache first(options);
      KvCache second(options);
      first.extend(inputs[0].view, inputs[1].view, inputs[2].view, kScale, apart.view);
      second.extend(inputs[0].view, inputs[1].view, inputs[2].view, kScale, in_place.view);
      CAPTURE(count, round);
      CHECK(same_bits(in_place.values(), apart.values()));
      CHECK(in_place.fences_intact());
      CHECK(bool(saved(second) == saved(first)));
    }
  }
}

TEST_CASE("an error in mid-prompt leaves the cache and the outputs as they were") {
  KvOptions options = {.kv_heads = 2, .head_dim = 8, .page_tokens = 8, .draft_tokens = 4};
  options.window_tokens = GENERATE(0, 10);
  // A call that closes no page, one that closes a page, and one that closes several.
  const std::int64_t count = GENERATE(2, 6, 40);
  const std::int64_t start = GENERATE(0, 23);
  CAPTURE(options.window_tokens, count, start);
  const Text text(options, 2, start + count);
  KvCache cache(options);
  text.extend(cache, 0, start);
  const Bytes before = saved(cache);
  const Values old_outputs = text.out.values();
  const auto check_unchanged = [&] {
    CHECK(bool(saved(cache) == before));
    CHECK(same_bits(text.out.values(), old_outputs));
  };

  // Only the last token's score overflows, which shows once all the others have been stored.
  const Text bad(options, 2, count, 9);
  write(bad.queries.view.slice(1, count - 1, 1), Values(32, 9e14F));
  write(bad.tokens.keys.view.slice(1, count - 1, 1), Values(16, 9e17F));
  const auto extend_badly = [&] {
    cache.extend(bad.queries.view, bad.tokens.keys.view, bad.tokens.values.view, 1e7,
                 text.out.view.slice(1, start, count));
  };
  check_error(extend_badly, {"extend", "overflow"});
  check_unchanged();
  write(bad.tokens.values.view.slice(1, count - 1, 1), Values(16, NAN));
  check_error(extend_badly, {"values", "nan"});
  check_unchanged();

  // Memory runs out at each allocation in turn. The fork makes the call copy what they share.
  KvCache untroubled = cache.fork();
  std::int64_t failures = 0;
  for (bool done = false; !done;) {
    try {
      with_allocation_limit(failures, [&] { text.extend(cache, start, count); });
      done = true;
    } catch (const std::exception&) {
      ++failures;
      check_unchanged();
    }
  }
  CHECK(failures > 0);
  const Values got = text.out.values();
  text.extend(untroubled, start, count);
  CHECK(same_bits(got, text.out.values()));
  CHECK(bool(saved(cache) == saved(untroubled)));
}

TEST_CASE("extend names what is wrong with its arguments") {
  KvCache cache({.kv_heads = 2, .head_dim = 4});
  const Tensor three({2, 3, 4});
  const auto extend = [&](const Tensor& queries, double scale, const Tensor& out) {
    cache.extend(queries.view, three.view, three.view, scale, out.view);
  };
  check_error(
      [&] {
        extend(Tensor({2, 4}), 1, Tensor({2, 4}));
      },
      {"[2, 4]", "[query_heads, 3, 4]"});
  check_error([&] { extend(Tensor({3, 3, 4}), 1, three); }, {"3 heads", "kv_heads"});
  check_error([&] { extend(three, 1, Tensor({2, 2, 4})); }, {"out", "[2, 3, 4]"});
  check_error([&] { extend(three, NAN, three); }, {"extend", "scale is nan"});
  check_error(
      [&] {
        extend(Tensor({2, 3, 4}, Values(24, 1e16F)), 1, three);
      },
      {"queries", "below 1e+15"});
  CHECK(cache.tokens() == 0);
  const Tensor wide({1, 1, 1025});
  check_error(
      [&] {
        KvCache({.kv_heads = 1, .head_dim = 1025})
            .extend(wide.view, wide.view, wide.view, 1, wide.view);
      },
      {"extend", "head_dim is 1025", "append and attend"});
}

TEST_CASE(
    "a step of extend allocates nothing once the open page has grown, unless it closes a page") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 64, .threads = 1};
  const Text text(options, 4, 300);
  KvCache cache(options);
  text.extend(cache, 0, 300);
  text.extend(cache, 0, 1);
  int allocating = 0;
  for (int t = 0; t < 256; ++t)
    allocating += count_allocations([&] { text.extend(cache, t, 1); }) > 0 ? 1 : 0;
  CHECK(allocating == 2);
}

TEST_CASE("rejected drafts' queries change how keys round, but not how well") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 32, .threads = 1};
  const Text text(options, 2, 420);
  const Text drafts(options, 2, 200, 2);
  const Values exact = text.tokens.attention(text.queries.values(), 420, kScale).out;
  KvCache plain(options);
  text.extend(plain, 0, 420);
  const double plain_error = squared_error(text.take_outputs(), exact);

  KvCache drafting(options);
  for (std::int64_t t = 0; t < 420; t += 4) {
    text.extend(drafting, t, 4);
    drafts.extend(drafting, t % 192, 4);
    drafting.truncate(t + 4);
  }
  CHECK(Tokens(drafting).values.values() == Tokens(plain).values.values());
  CHECK(Tokens(drafting).keys.values() != Tokens(plain).keys.values());
  CHECK(squared_error(text.take_outputs(), exact) < 1.2 * plain_error);
}

TEST_CASE("a draft on a fork leaves no trace, even if it closes a page") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 32};
  const Text text(options, 2, 160);
  KvCache cache(options);
  text.extend(cache, 0, 150);
  const Bytes before = saved(cache);
  KvCache attempt = cache.fork();
  text.extend(attempt, 150, 10);
  CHECK(attempt.bytes() < cache.bytes());
  CHECK(bool(saved(cache) == before));
}

TEST_CASE("extend works from C, with one token's queries in two axes") {
  const auto handle =
      create(spanstep_kv_create, spanstep_kv_destroy, R"({"kv_heads": 1, "head_dim": 2})");
  Values zeros(2);
  Values value = {1, 2};
  Values out(2);
  const std::array views = {spanstep_matrix(zeros.data(), SPANSTEP_F32, 1, 2),
                            spanstep_stack(value.data(), SPANSTEP_F32, 1, 1, 2),
                            spanstep_matrix(out.data(), SPANSTEP_F32, 1, 2)};
  ok(spanstep_kv_extend(handle.get(), &views[0], &views[1], &views[1], 1, &views[2]));
  value[0] = 3;
  ok(spanstep_kv_extend(handle.get(), &views[0], &views[1], &views[1], 1, &views[2]));
  CHECK(out == Values{2, 2});
  refused(spanstep_kv_extend(handle.get(), &views[0], &views[1], nullptr, 1, &views[2]), "values");
}

}  // namespace
}  // namespace test
