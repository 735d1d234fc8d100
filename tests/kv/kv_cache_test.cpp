// Appending, cutting, forking and memory.
#include <malloc.h>

#include "kv/tokens.h"
#include "support/allocations.h"
#include "support/c_api.h"
#include "support/executors.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

double heap_bytes() { return static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd); }

TEST_CASE("how tokens and queries arrive, and on which threads, makes no difference") {
  for (const DType dtype : kDTypes) {
    const KvOptions options = {.kv_heads = 3,
                               .head_dim = 40,
                               .page_tokens = 32,
                               .sink_tokens = 3,
                               .threads = 1,
                               .value_dim = 24,
                               .open_dtype = dtype,
                               .draft_tokens = 10};
    const Tokens tokens(options, 400);
    // Enough to pass the point where the statistics fade.
    const Tensor observed({6, dtype == DType::f32 ? 2400 : 400, 40}, {}, DType::bf16);
    write(observed.view, gaussian(observed.view.size(), 5));
    const Values queries = gaussian(240, 4);
    KvCache at_once(options);
    at_once.observe(observed.view);
    tokens.append_to(at_once, 0, 400);
    ThreadExecutor executor;
    for (const std::int64_t stride : {1, 5, 80}) {
      KvCache cache(options);
      cache.set_threads(7, stride == 80 ? &executor : nullptr);
      for (std::int64_t first = 0; first < observed.view.shape[1]; first += stride)
        cache.observe(observed.view.slice(1, first, stride));
      for (std::int64_t first = 0; first < 400; first += stride)
        tokens.append_to(cache, first, stride);
      CHECK(bool(saved(cache) == saved(at_once)));
      CHECK(same_bits(attend(cache, queries, 0.1), attend(at_once, queries, 0.1)));
    }
    const Tensor keys({3, 32, 40}, {}, DType::f32, Layout::column_major);
    const Tensor values({3, 32, 24}, {}, DType::f32, Layout::spaced);
    const Tokens decoded(at_once);
    for (const std::int64_t first : {1, 5, 368}) {
      at_once.read(first, keys.view, values.view);
      CHECK(same_bits(Tokens(options, 32, keys.values(), values.values()).run(0, 32),
                      decoded.run(first, 32)));
    }
    CHECK(relative_error(decoded.run(384, 16), tokens.run(384, 16), {}) <=
          (dtype == DType::f32 ? 0 : 3e-3));
  }
}

TEST_CASE("truncating keeps the earlier tokens as they read, whatever follows") {
  const KvOptions options = {.kv_heads = 2,
                             .head_dim = 8,
                             .key_bits = 3,
                             .value_bits = 5,
                             .page_tokens = 16,
                             .sink_tokens = 2,
                             .draft_tokens = 4};
  const Tokens tokens(options, 80);
  for (const std::int64_t kept : {40, 35, 32, 31, 20, 17, 5, 3, 2, 1, 0}) {
    KvCache cache(options);
    tokens.append_to(cache, 0, 40);
    const Tokens before(cache);
    cache.truncate(kept);
    CAPTURE(kept);
    CHECK(Tokens(cache).run(0, kept) == before.run(0, kept));
    tokens.append_to(cache, kept, 80 - kept);
    const Tokens after(cache);
    CHECK(after.run(0, std::min<std::int64_t>(kept, 32)) ==
          before.run(0, std::min<std::int64_t>(kept, 32)));
    CHECK(relative_error(after.run(0, 80), tokens.run(0, 80), {}) < 0.12);
    const Values queries = gaussian(32, 3);
    CHECK(relative_error(attend(cache, queries, 0.3), after.attention(queries, 1, 0.3).out, {}) <
          rounding_of(options));
    if (kept >= 32 || kept <= 2) CHECK(bool(saved(cache) == saved(filled(options, 80))));
  }
}

TEST_CASE("a prefix that is reused again and again is quantized once") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 64};
  const Tokens more(options, 360, 2);
  for (const std::int64_t added : {40, 160}) {
    KvCache cache = filled(options, 360);
    Bytes once;
    for (int round = 0; round < 200; ++round) {
      more.append_to(cache, round, added);
      cache.truncate(360);
      if (round == 0) once = saved(cache);
    }
    CHECK(bool(saved(cache) == once));
    CHECK(squared_error(Tokens(cache).values.values(), Tokens(options, 360).values.values()) <
          0.0085);
  }
}

TEST_CASE("a rejected draft may close a page early, but with the codes that it would get later") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 8, .page_tokens = 32, .draft_tokens = 8};
  const Tokens tokens(options, 100);
  const Tokens drafts(options, 8, 2);
  for (const std::int64_t rejected : {3, 8}) {
    KvCache cache(options);
    KvCache plain(options);
    KvCache ahead(options);
    tokens.append_to(ahead, 0, rejected);
    int closed_early = 0;
    for (std::int64_t t = 0; t < 80; ++t) {
      for (KvCache* each : {&cache, &plain}) tokens.append_to(*each, t, 1);
      tokens.append_to(ahead, t + rejected, 1);
      drafts.append_to(cache, 0, rejected);
      cache.truncate(t + 1);
      CHECK(Tokens(cache).run(0, t + 1) == Tokens(ahead).run(0, t + 1));
      closed_early += saved(cache) == saved(plain) ? 0 : 1;
    }
    CHECK(closed_early == 2 * rejected);
  }
}

TEST_CASE("a cache that is cut back for a new text forgets the old text's queries") {
  const KvOptions options = {.kv_heads = 1, .head_dim = 32};
  const Tokens tokens(options, 300);
  Values skewed = gaussian(100 * 32, 3);
  for (std::size_t i = 0; i < skewed.size(); i += 32) skewed[i] *= 100;
  struct Cut {
    std::int64_t from, to;
    bool forgets;
  };
  for (const auto [from, to, forgets] : {Cut{0, 0, true},
                                         {10, 0, true},
                                         {300, 0, true},
                                         {300, 1, true},
                                         {100, 20, true},
                                         {100, 68, false},
                                         {159, 128, false},
                                         {300, 128, false}}) {
    KvCache cache(options);
    observe(cache, skewed, 100);
    tokens.append_to(cache, 0, from);
    cache.truncate(to);
    KvCache unobserved(options);
    tokens.append_to(unobserved, 0, to);
    CAPTURE(from, to);
    if (to == 0) CHECK(cache.allocated_bytes() == unobserved.allocated_bytes());
    for (KvCache* each : {&cache, &unobserved}) tokens.append_to(*each, to, 300 - to);
    CHECK((Tokens(cache).run(128, 128) == Tokens(unobserved).run(128, 128)) == forgets);
  }
}

TEST_CASE("a page that is cut gives back the memory of the tokens that it loses") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 64};
  KvCache cache = filled(options, 160);
  const std::int64_t whole = cache.allocated_bytes();
  cache.truncate(17);
  CHECK(whole - cache.allocated_bytes() > 111 * 256 / 2);
}

TEST_CASE("a fork that has not grown holds under 20 KB, at any length") {
  // The second has as many pages as 128,000 tokens make by default.
  for (const auto& [options, count] : {std::pair(KvOptions{.kv_heads = 8, .head_dim = 128}, 280),
                                       {{.kv_heads = 1, .head_dim = 4, .page_tokens = 2}, 2000}}) {
    KvCache parent = filled(options, count);
    observe(parent, gaussian(8 * options.head_dim, 3));
    const std::int64_t alone = parent.allocated_bytes();
    const double before = heap_bytes();
    KvCache fork = parent.fork();
    fork.truncate(count - 5);
    CHECK(heap_bytes() - before < 20000);
    CHECK(parent.allocated_bytes() + fork.allocated_bytes() - alone < 20000);
    CHECK(parent.allocated_bytes() + fork.allocated_bytes() > alone);
  }
}

TEST_CASE("forks that grow at once on their own threads do not disturb each other") {
  const KvOptions options = {
      .kv_heads = 1, .head_dim = 16, .page_tokens = 8, .threads = 1, .draft_tokens = 2};
  const Tokens tokens(options, 40);
  const auto grow = [&](KvCache& cache, std::int64_t which) {
    Values out(16 * (1 + which));
    const ConstView keys = tokens.keys.view.slice(1, which, 1 + which);
    cache.truncate(cache.tokens() - which % 2);
    cache.extend(keys, keys, keys, 0.1, stack(out.data(), 1, 1 + which, 16));
  };
  // Whichever grows last finds the memory its own, and writes where the others have just read.
  for (std::int64_t round = 0; round < 200; ++round) {
    const auto start = [&] {
      KvCache cache(options);
      tokens.append_to(cache, 0, 10 + round % 16);
      grow(cache, 0);
      return cache;
    };
    std::vector<KvCache> forks;
    forks.push_back(start());
    while (forks.size() < 3) forks.push_back(forks.back().fork());
    {
      std::array<std::jthread, 3> threads;
      for (int i = 0; i < 3; ++i) threads[i] = std::jthread([&, i] { grow(forks[i], i); });
    }
    for (int i = 0; i < 3; ++i) {
      KvCache alone = start();
      grow(alone, i);
      CHECK(bool(saved(forks[i]) == saved(alone)));
    }
  }
}

TEST_CASE("forks share their closed pages, and go on like the original on their own threads") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 64, .threads = 1};
  const Tokens tokens(options, 2400);
  const Values queries = gaussian(512, 3);
  const auto start = [&] {
    KvCache cache(options);
    observe(cache, queries);
    tokens.append_to(cache, 0, 2090);
    return cache;
  };
  const auto go_on = [&](KvCache& cache, std::int64_t kept) {
    Values out(512);
    cache.truncate(kept);
    for (std::int64_t first = 2100; first < 2400; first += 30) {
      cache.observe(matrix(queries.data(), 8, 64));
      tokens.append_to(cache, first, 30);
      cache.attend(matrix(queries.data(), 8, 64), 0.1, matrix(out.data(), 8, 64));
    }
  };
  constexpr std::array<std::int64_t, 3> kKept = {2090, 2000, 100};
  std::vector<KvCache> forks;
  {
    const KvCache parent = start();
    const std::int64_t alone = parent.allocated_bytes();
    forks.push_back(parent.fork());
    CHECK(bool(saved(forks[0]) == saved(parent)));
    const std::int64_t closed = 2047 * 256 / 2;
    CHECK(parent.allocated_bytes() + forks[0].allocated_bytes() < 2 * alone - closed);
    forks.push_back(parent.fork());
    forks.push_back(forks[0].fork());
  }
  {
    std::array<std::jthread, 3> threads;
    for (int i = 0; i < 3; ++i) threads[i] = std::jthread([&, i] { go_on(forks[i], kKept[i]); });
  }
  for (int i = 0; i < 3; ++i) {
    KvCache alone = start();
    go_on(alone, kKept[i]);
    CHECK(bool(saved(forks[i]) == saved(alone)));
  }
}

TEST_CASE(
    "with a 16-bit open page the heap holds 5.5 bits a value at 4,096 tokens, and 4.9 at 16,384") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 64, .threads = 1, .open_dtype = DType::f16};
  const Tokens tokens(options, 256);
  const Tensor queries({8, 256, 64}, gaussian(8 * 256 * 64, 3));
  const Tensor out({8, 256, 64});
  const double before = heap_bytes();
  KvCache cache(options);
  CHECK(cache.allocated_bytes() < 4096);
  cache.observe(queries.view);
  for (const auto& [count, most] : {std::pair(4096, 5.5), {16384, 4.9}}) {
    // The last ones come singly, so that the open page grows to its full size.
    while (cache.tokens() < count)
      tokens.append_to(cache, 0, cache.tokens() + 256 < count ? 256 : 1);
    cache.attend(queries.view.slice(1, 0, 20), 0.1, out.view.slice(1, 0, 20));
    cache.attend(queries.view.slice(1, 0, 1), 0.1, out.view.slice(1, 0, 1));
    const double grown = heap_bytes() - before;
    const auto reported = static_cast<double>(cache.allocated_bytes());
    CHECK(8 * reported / (256.0 * count) <= most);
    // A sanitizer has a heap of its own, which glibc does not count.
    if (grown > 0) CHECK(std::abs(grown / reported - 1) < 0.02);
  }
}

TEST_CASE("memory grows in step with the heads, past 2 MiB too") {
  const Values numbers = gaussian(160 * 128, 1);
  // 13 heads take the open page past that size. 60 take the statistics and a step's scratch.
  const auto bytes_per_head = [&](std::int64_t heads) {
    KvCache cache({.kv_heads = heads, .head_dim = 128, .threads = 1});
    const auto tokens = [&](std::int64_t rows, std::int64_t count) {
      return strided(numbers.data(), 3, {rows, count, 128}, {0, 128, 1});
    };
    Values out(5 * heads * 16 * 128);
    cache.observe(tokens(heads, 1));
    cache.append(tokens(heads, 159), tokens(heads, 159));
    cache.attend_part(tokens(5 * heads, 16), 0.1, 0, 1, stack(out.data(), 5 * heads, 16, 128), {});
    return static_cast<double>(cache.allocated_bytes()) / static_cast<double>(heads);
  };
  const double of_twelve = bytes_per_head(12);
  CHECK(bytes_per_head(13) <= of_twelve);
  CHECK(bytes_per_head(60) <= of_twelve);
}

TEST_CASE("caches that share scratch hold it once") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 64, .threads = 1};
  const Values queries = gaussian(512, 3);
  KvCache first = filled(options, 200);
  KvCache second = filled(options, 200);
  const std::int64_t idle = first.allocated_bytes();
  const Values want = attend(first, queries, 0.1);
  const std::int64_t scratch = first.allocated_bytes() - idle;
  second.share_scratch(first);
  second.load(saved(first));
  CHECK(same_bits(attend(second, queries, 0.1), want));
  CHECK(scratch > 1000);
  CHECK(first.allocated_bytes() + second.allocated_bytes() <= 2 * idle + scratch);
  first = KvCache(options);
  CHECK(same_bits(attend(second, queries, 0.1), want));
}

TEST_CASE("bad input and a lack of memory leave the cache unchanged") {
  const KvOptions options = {.kv_heads = 2, .head_dim = 4, .page_tokens = 4, .draft_tokens = 1};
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
  check_error([] { KvCache({.kv_heads = 1, .head_dim = 4, .open_dtype = DType::f64}); },
              {"open_dtype", "f32, bf16, f16"});
  check_error([] { KvCache({}); }, {"kv_heads is 0"});
  check_error([] { KvCache({.head_dim = 4}); }, {"kv_heads is 0"});
  check_error([] { KvCache({.kv_heads = 1, .head_dim = 4, .sink_tokens = 128}); },
              {"sink_tokens is 128"});
  check_error([&] { attend(cache, Values(56), 1, 7); }, {"7 tokens", "has 6"});
  check_error([&] { observe(cache, Values(8, 1e16F)); }, {"queries", "below 1e+15"});
  const Tensor both({2, 4});
  const auto part = [&](std::int64_t count, const View& sums) {
    cache.attend_part(both.view, 1, 0, count, both.view, sums);
  };
  check_error([&] { part(7, {}); }, {"7 tokens"});
  check_error([&] { part(6, Tensor({3}).view); }, {"log_sum_exp", "[3]", "[2]"});
  check_error([&] { part(6, Tensor({2}, {}, DType::f16).view); }, {"log_sum_exp", "f32"});
  check_error([&] { cache.append(more.keys.view, more.values.view.slice(2, 0, 3)); },
              {"values", "[2, 9, 4]"});
  check_error(
      [&] {
        more.append_to(*std::make_unique<KvCache>(
                           KvOptions{.kv_heads = 2, .head_dim = 4, .open_dtype = DType::f16}),
                       0, 9);
      },
      {"65520", "open_dtype"});
  KvCache empty(options);
  check_error([&] { attend(empty, Values(8), 1); }, {"empty"});
  CHECK(bool(saved(cache) == before));
  const auto starve = [&](const std::function<void()>& call) {
    const Bytes start = saved(cache);
    for (std::int64_t allowed = 0;; ++allowed) {
      try {
        with_allocation_limit(allowed, call);
        return allowed;
      } catch (const std::exception&) {
        CHECK(bool(saved(cache) == start));
      }
    }
  };
  CHECK(starve([&] { cache.observe(both.view); }) > 0);
  CHECK(starve([&] { more.append_to(cache, 0, 8); }) > 0);
  CHECK(starve([&] { cache.truncate(6); }) > 0);
  CHECK(starve([&] { cache.load(before); }) > 0);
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

  spanstep_kv* fork = nullptr;
  ok(spanstep_kv_observe(kv, &views[1]));
  ok(spanstep_kv_fork(kv, &fork));
  ok(spanstep_kv_share_scratch(fork, kv));
  ok(spanstep_kv_allocated_bytes(fork, &count));
  CHECK(count > 16);
  float sum = 0;
  const spanstep_view sums = spanstep_flat(&sum, SPANSTEP_F32, 1);
  ok(spanstep_kv_attend_part(fork, &views[1], 1, 0, 1, &views[1], &sums));
  CHECK(sum == 11);
  ok(spanstep_kv_attend_part(fork, &views[1], 1, 0, 0, &views[1], nullptr));
  CHECK(out == Values{0, 0, 3, 4});
  spanstep_kv_destroy(fork);
  refused(spanstep_kv_share_scratch(kv, nullptr), "other");
  refused(spanstep_kv_create(R"({"kv_heads": 1, "head_dim": 2, "page_tokens": 1})", &fork),
          "sink_tokens must be below page_tokens");
  create(spanstep_kv_create, spanstep_kv_destroy,
         R"({"kv_heads": 1, "head_dim": 2, "value_dim": 3, "open_dtype": "bf16", "draft_tokens": 4,
             "window_tokens": 4096, "soft_cap": 50})");
}

}  // namespace
}  // namespace test
