// Two sequences share a prompt's closed pages. One of them tries a draft, and takes it back.
#include <spanstep/kv_cache.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kQueryHeads = 8;
constexpr std::int64_t kDim = 64;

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

  const spanstep::ConstView query_view = spanstep::stack(queries.data(), kQueryHeads, tokens, kDim);
  cache.observe(query_view);
  cache.append(spanstep::stack(keys.data(), kKvHeads, tokens, kDim),
               spanstep::stack(values.data(), kKvHeads, tokens, kDim));
  cache.attend(query_view, 1 / std::sqrt(kDim),
               spanstep::stack(out.data(), kQueryHeads, tokens, kDim));
  return out;
}

}  // namespace

int main() {
  spanstep::KvCache plain(
      {.kv_heads = kKvHeads, .head_dim = kDim, .open_dtype = spanstep::DType::f16});
  forward(plain, 1000, 1);  // The prompt.
  const std::int64_t alone = plain.allocated_bytes();

  spanstep::KvCache drafting = plain.fork();
  std::printf("one sequence holds %ld bytes, and two hold %ld\n", static_cast<long>(alone),
              static_cast<long>(plain.allocated_bytes() + drafting.allocated_bytes()));

  // Both get the same token. Then a draft of six more is checked in one call, and rejected.
  forward(plain, 1, 2);
  forward(drafting, 1, 2);
  forward(drafting, 6, 3);
  drafting.truncate(drafting.tokens() - 6);

  const bool same = forward(drafting, 1, 4) == forward(plain, 1, 4);
  std::printf("the next token's attention is %s\n", same ? "as if there was no draft" : "changed");
  return same ? 0 : 1;
}
