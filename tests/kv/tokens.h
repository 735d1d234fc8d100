// Keys and values for the cache's tests, and attention on them by its definition.
#pragma once

#include <cmath>

#include "support/catch.h"
#include "support/tensor.h"

namespace test {

using spanstep::KvCache;
using spanstep::KvOptions;
using Bytes = std::vector<std::byte>;

inline std::int64_t value_dim(const KvOptions& o) {
  return o.value_dim > 0 ? o.value_dim : o.head_dim;
}

/// With all of float32's bits, which `gaussian` leaves unused.
inline Values fine_gaussian(std::int64_t count, std::uint64_t seed) {
  Values numbers = gaussian(count, seed);
  for (std::int64_t i = 0; i < count; ++i) numbers[i] *= 1 + 1e-4F * static_cast<float>(i % 37);
  return numbers;
}

/// How far attention may be from that on the decoded tokens, if no page counts as faint. Products
/// with codes of up to 4 bits round their other factor to bytes, and others to 16 bits.
inline double rounding_of(const KvOptions& o) {
  return std::min(o.key_bits, o.value_bits) <= 4 ? 0.03 : 1e-4;
}

/// For tests of which tokens a query sees: under these options, one wrong token shows.
inline KvOptions precise(KvOptions options) {
  options.key_bits = options.value_bits = 5;
  options.faint_share = 0;
  return options;
}

struct Attended {
  Values out;
  Values log_sum_exp;
};

struct Tokens {
  Tokens(const KvOptions& o, std::int64_t count, const Values& k, const Values& v)
      : options(o),
        keys({o.kv_heads, count, o.head_dim}, k),
        values({o.kv_heads, count, value_dim(o)}, v) {}

  /// Keys with offsets and a few wide channels, as real ones have, and plain values.
  Tokens(const KvOptions& o, std::int64_t count, std::uint64_t seed = 1)
      : Tokens(o, count, {}, fine_gaussian(o.kv_heads * count * value_dim(o), seed + 1000)) {
    Values numbers = fine_gaussian(keys.view.size(), seed);
    for (std::int64_t i = 0; i < std::ssize(numbers); ++i) {
      const std::int64_t channel = i % o.head_dim;
      numbers[i] = numbers[i] * (channel % 16 == 3 ? 4.0F : 1.0F) + static_cast<float>(channel % 5);
    }
    write(keys.view, numbers);
  }

  explicit Tokens(KvCache& cache) : Tokens(cache.options(), cache.tokens(), {}, {}) {
    cache.read(0, keys.view, values.view);
  }

  void append_to(KvCache& cache, std::int64_t first, std::int64_t count) const {
    cache.append(keys.view.slice(1, first, count), values.view.slice(1, first, count));
  }

  /// The keys and then the values of a run of tokens.
  [[nodiscard]] Values run(std::int64_t first, std::int64_t count) const {
    Values all = read(keys.view.slice(1, first, count));
    const Values more = read(values.view.slice(1, first, count));
    all.insert(all.end(), more.begin(), more.end());
    return all;
  }

  /// Of [heads, n, head_dim] queries, over tokens [first, end), with the options' window and cap.
  [[nodiscard]] Attended attention(const Values& queries, std::int64_t n, double scale,
                                   std::int64_t first = 0, std::int64_t end = 1 << 30) const {
    const auto [heads, tokens, dim] = keys.view.shape;
    const std::int64_t width = value_dim(options);
    const std::int64_t rows = std::ssize(queries) / dim;
    const Values all_keys = keys.values();
    const Values all_values = values.values();
    Attended result;
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t own = tokens - n + row % n;
      const float* q = &queries[row * dim];
      std::vector<double> room(width);
      double* sums = room.data();
      double total = 0;
      for (std::int64_t t = first; t <= own && t < end; ++t) {
        const std::int64_t window = options.window_tokens;
        if (window > 0 && t <= own - window && t >= options.sink_tokens) continue;
        const float* k = &all_keys[(row * heads / rows * tokens + t) * dim];
        const float* v = &all_values[(row * heads / rows * tokens + t) * width];
        double score = 0;
        for (std::int64_t c = 0; c < dim; ++c) score += scale * q[c] * k[c];
        const double cap = options.soft_cap;
        const double weight = std::exp(cap > 0 ? cap * std::tanh(score / cap) : score);
        for (std::int64_t c = 0; c < width; ++c) sums[c] += weight * v[c];
        total += weight;
      }
      for (const double sum : room)
        result.out.push_back(total > 0 ? static_cast<float>(sum / total) : 0);
      result.log_sum_exp.push_back(static_cast<float>(std::log(total)));
    }
    return result;
  }

  KvOptions options;
  Tensor keys;
  Tensor values;
};

inline KvCache filled(const KvOptions& options, std::int64_t tokens) {
  KvCache cache(options);
  Tokens(options, tokens).append_to(cache, 0, tokens);
  return cache;
}

/// [heads, dim] for one token, else [heads, n, dim].
inline Shape query_shape(std::int64_t rows, std::int64_t n, std::int64_t dim) {
  return n == 1 ? Shape{rows, dim} : Shape{rows / n, n, dim};
}

inline Values attend(KvCache& cache, const Values& queries, double scale, std::int64_t n = 1) {
  const std::int64_t dim = cache.options().head_dim;
  const std::int64_t rows = std::ssize(queries) / dim;
  const Tensor out(query_shape(rows, n, value_dim(cache.options())), {}, spanstep::DType::f32,
                   Layout::padded);
  cache.attend(Tensor(query_shape(rows, n, dim), queries).view, scale, out.view);
  CHECK(out.fences_intact());
  return out.values();
}

inline void observe(KvCache& cache, const Values& queries, std::int64_t n = 1) {
  const std::int64_t dim = cache.options().head_dim;
  cache.observe(Tensor(query_shape(std::ssize(queries) / dim, n, dim), queries).view);
}

inline Bytes saved(const KvCache& cache) {
  Bytes bytes(cache.saved_bytes());
  cache.save(bytes);
  return bytes;
}

inline double squared_error(const Values& got, const Values& want) {
  return std::pow(relative_error(got, want, {}), 2);
}

}  // namespace test
