// The cache's public calls: all checks, and then the layer.
#include "spanstep/kv_cache.h"

#include "exec/overlap.h"
#include "exec/views.h"
#include "kv/layer.h"
#include "lut/finite.h"

namespace spanstep::internal {
namespace {

/// Sums of squares of a token stay finite below this.
constexpr double kLargestValue = 1e18;

void check_pair(const ConstView& keys, const ConstView& values, const KvOptions& options) {
  check_readable(keys, {"keys"});
  check_readable(values, {"values"});
  if (keys.rank != 3 || keys.shape[0] != options.kv_heads || keys.shape[2] != options.head_dim) {
    fail("keys: shape is ", shape_text(keys), ", but must be [", options.kv_heads, ", tokens, ",
         options.head_dim, ']');
  }
  if (!same_shape(keys, values))
    fail("values: shape is ", shape_text(values), ", but the keys' is ", shape_text(keys));
}

}  // namespace

Fields stored_fields(KvOptions& options) {
  return {{"kv_heads", &options.kv_heads, between(1, 1 << 16)},
          {"head_dim", &options.head_dim, between(1, 1 << 16)},
          {"key_bits", &options.key_bits, between(1, 8)},
          {"value_bits", &options.value_bits, between(1, 8)},
          {"page_tokens", &options.page_tokens, between(1, 1 << 16)},
          {"sink_tokens", &options.sink_tokens,
           between(0, static_cast<double>(options.page_tokens) - 1)}};
}

Fields fields_of(KvOptions& options) {
  return stored_fields(options).append_all(runtime_fields(options.threads, options.isa));
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

KvCache::KvCache(const KvOptions& options) {
  check("kv", fields_of(bindable(options)));
  layer_ = std::make_unique<KvLayer>(options);
}

KvCache::KvCache(KvCache&& other) noexcept = default;
KvCache& KvCache::operator=(KvCache&& other) noexcept = default;
KvCache::~KvCache() = default;

void KvCache::append(const ConstView& keys, const ConstView& values) {
  check_pair(keys, values, options());
  check_finite(keys, {"keys"}, layer_->team, layer_->tables.memory, kLargestValue);
  check_finite(values, {"values"}, layer_->team, layer_->tables.memory, kLargestValue);
  if (keys.size() > 0) layer_->append({keys, values});
}

void KvCache::attend(const ConstView& queries, double scale, const View& out) {
  check_matrix(queries, -1, options().head_dim, {"queries"});
  check_matrix(out, queries.shape[0], options().head_dim, {"out"});
  check_writable(out, {"out"});
  if (queries.shape[0] % options().kv_heads != 0) {
    fail("queries: there are ", queries.shape[0], " heads, which is no multiple of kv_heads, ",
         options().kv_heads);
  }
  check("attend", {{"scale", &scale, between(-kLargestValue, kLargestValue)}});
  check_finite(queries, {"queries"}, layer_->team, layer_->tables.memory);
  if (tokens() == 0) fail("attend: the cache is empty");
  if (queries.size() > 0) layer_->attend(queries, scale, out);
}

void KvCache::read(std::int64_t first_token, const View& keys, const View& values) {
  check_pair(keys, values, options());
  check_writable(keys, {"keys"});
  check_writable(values, {"values"});
  if (overlaps(keys, values)) fail("values: they share memory with the keys");
  check_tokens(first_token, keys.shape[1], tokens());
  if (keys.size() > 0) layer_->read(first_token, {keys, values});
}

void KvCache::truncate(std::int64_t tokens) {
  check_tokens(0, tokens, layer_->tokens);
  layer_->truncate(tokens);
}

void KvCache::save(const std::filesystem::path& path) const {
  Sink sink(path);
  layer_->save(sink);
}

void KvCache::save(std::span<std::byte> memory) const {
  Sink sink(memory, layer_->saved_bytes());
  layer_->save(sink);
}

void KvCache::load(const std::filesystem::path& path) {
  KvCache fresh(options());
  fresh.layer_->load(Source(path));
  *this = std::move(fresh);
}

void KvCache::load(std::span<const std::byte> memory) {
  KvCache fresh(options());
  fresh.layer_->load(Source(memory));
  *this = std::move(fresh);
}

void KvCache::set_threads(int threads, Executor* executor) {
  KvOptions wanted = options();
  wanted.threads = threads;
  wanted.executor = executor;
  check("kv", fields_of(bindable(wanted)));
  layer_->team = Threads(threads, executor);
  layer_->options = wanted;
}

std::size_t KvCache::saved_bytes() const { return layer_->saved_bytes(); }
std::int64_t KvCache::tokens() const { return layer_->tokens; }
std::int64_t KvCache::bytes() const { return layer_->bytes(); }
const KvOptions& KvCache::options() const { return layer_->options; }

}  // namespace spanstep
