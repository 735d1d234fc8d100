// Two sequences share a prompt. One of them checks a draft, and keeps a part of it.
#include <spanstep/kv_cache.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kQueryHeads = 8;
constexpr std::int64_t kDim = 64;
constexpr std::int64_t kPromptTokens = 1050;

/// One layer's attention for some new tokens. The seed stands in for a model and those tokens.
std::vector<float> forward(spanstep::KvCache& cache, std::int64_t tokens, unsigned seed) {
  std::mt19937 random(seed);
  const auto numbers = [&](std::int64_t heads) {
    std::vector<float> all(heads * tokens * kDim);
    for (float& x : all) x = std::normal_distribution<float>()(random);
    return all;
  };
  const std::vector<float> queries = numbers(kQueryHeads);
  const std::vector<float> keys = numbers(kKvHeads);
  const std::vector<float> values = numbers(kKvHeads);
  std::vector<float> out(queries.size());
  cache.extend(spanstep::stack(queries.data(), kQueryHeads, tokens, kDim),
               spanstep::stack(keys.data(), kKvHeads, tokens, kDim),
               spanstep::stack(values.data(), kKvHeads, tokens, kDim), 1 / std::sqrt(kDim),
               spanstep::stack(out.data(), kQueryHeads, tokens, kDim));
  return out;
}

}  // namespace

int main() {
  spanstep::KvCache first(
      {.kv_heads = kKvHeads, .head_dim = kDim, .open_dtype = spanstep::DType::f16});
  forward(first, kPromptTokens, 1);
  const std::int64_t alone = first.allocated_bytes();

  spanstep::KvCache second = first.fork();
  std::printf("one sequence holds %ld bytes, and two hold %ld\n", static_cast<long>(alone),
              static_cast<long>(first.allocated_bytes() + second.allocated_bytes()));

  // A fork also lets a token be tried without a trace.
  spanstep::KvCache trial = first.fork();
  const std::vector<float> expected = forward(trial, 1, 4);

  // The second checks a draft of eight tokens in one call, accepts three, and decodes on.
  forward(second, 8, 2);
  second.truncate(kPromptTokens + 3);
  forward(second, 1, 3);

  const bool same = forward(first, 1, 4) == expected;
  std::printf("the second has %ld tokens, and the first is %s\n",
              static_cast<long>(second.tokens()), same ? "as if it were alone" : "changed");
  return same ? 0 : 1;
}
