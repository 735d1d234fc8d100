// What tests/data/kv_v2.bin was made from. Never change it.
#pragma once

#include <spanstep/kv_cache.h>

#include "support/samples.h"

namespace test {

/// A whole page with two sinks in it, a page that was cut, open tokens in f16, and statistics.
struct SampleCache {
  static constexpr spanstep::KvOptions kOptions = {.kv_heads = 1,
                                                   .head_dim = 80,
                                                   .key_bits = 5,
                                                   .threads = 1,
                                                   .value_dim = 64,
                                                   .open_dtype = spanstep::DType::f16,
                                                   .draft_tokens = 32};
  static constexpr std::int64_t kTokens = 170;

  SampleCache() {
    for (const auto& [numbers, dim] : {std::pair(&keys, 80), {&values, 64}}) {
      for (int i = 0; i < kTokens * dim; ++i) {
        float& x = (*numbers)[i];
        x = i / dim == 50 || i / dim == 99 ? x / 64 : x + static_cast<float>(i % dim % 3 - 1);
      }
    }
  }

  [[nodiscard]] spanstep::KvCache make(spanstep::Isa isa) const {
    spanstep::KvOptions options = kOptions;
    options.isa = isa;
    spanstep::KvCache cache(options);
    const auto append = [&](std::int64_t first, std::int64_t count) {
      cache.append(spanstep::stack(&keys[80 * first], 1, count, 80),
                   spanstep::stack(&values[64 * first], 1, count, 64));
    };
    const Values queries = sample_values(200 * 80, 3);
    cache.observe(spanstep::matrix(queries.data(), 200, 80));
    append(0, kTokens);
    append(0, kTokens);
    cache.truncate(165);
    append(165, 5);
    return cache;
  }

  Values keys = sample_values(kTokens * 80, 1);
  Values values = sample_values(kTokens * 64, 2);
};

}  // namespace test
