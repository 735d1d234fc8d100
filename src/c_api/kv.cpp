#include "base/json_options.h"
#include "c_api/boundary.h"
#include "kv/layer.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

struct spanstep_kv {
  KvCache cache;
  std::shared_ptr<HostExecutor> executor = {};  ///< Shared with forks.
};

namespace {

template <class Handle, class Body>
spanstep_status with_cache(Handle* handle, Body body) {
  return guarded([&] { body(required(handle, "kv").cache); });
}

/// One for each token of the queries. The two structs have the same members.
std::span<const KvRange> ranges_for(const View& queries, const spanstep_kv_range* ranges) {
  static_assert(sizeof(KvRange) == sizeof(spanstep_kv_range));
  const auto count = static_cast<std::size_t>(queries.rank == 3 ? queries.shape[1] : 1);
  return {count == 0 ? nullptr : reinterpret_cast<const KvRange*>(&required(ranges, "ranges")),
          count};
}

}  // namespace

spanstep_status spanstep_kv_create(const char* options, spanstep_kv** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    KvOptions parsed;
    JsonOptions("kv", options).read("kv", fields_of(parsed));
    *out = new spanstep_kv{KvCache(parsed)};
  });
}

spanstep_status spanstep_kv_fork(const spanstep_kv* kv, spanstep_kv** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    *out = new spanstep_kv{required(kv, "kv").cache.fork(), kv->executor};
  });
}

void spanstep_kv_destroy(spanstep_kv* kv) { delete kv; }

spanstep_status spanstep_kv_set_executor(spanstep_kv* kv, const spanstep_executor* executor) {
  return with_cache(kv, [&](KvCache& c) {
    auto adapter = std::make_shared<HostExecutor>(executor);
    c.set_threads(c.options().threads, adapter->or_null());
    kv->executor = std::move(adapter);
  });
}

spanstep_status spanstep_kv_share_scratch(spanstep_kv* kv, const spanstep_kv* other) {
  return with_cache(kv, [&](KvCache& c) { c.share_scratch(required(other, "other").cache); });
}

spanstep_status spanstep_kv_extend(spanstep_kv* kv, const spanstep_view* queries,
                                   const spanstep_view* keys, const spanstep_view* values,
                                   double scale, const spanstep_view* out) {
  return with_cache(kv, [&](KvCache& c) {
    c.extend(view_of(queries, "queries"), view_of(keys, "keys"), view_of(values, "values"), scale,
             view_of(out, "out"));
  });
}

spanstep_status spanstep_kv_observe(spanstep_kv* kv, const spanstep_view* queries) {
  return with_cache(kv, [&](KvCache& c) { c.observe(view_of(queries, "queries")); });
}

spanstep_status spanstep_kv_append(spanstep_kv* kv, const spanstep_view* keys,
                                   const spanstep_view* values) {
  return with_cache(
      kv, [&](KvCache& c) { c.append(view_of(keys, "keys"), view_of(values, "values")); });
}

spanstep_status spanstep_kv_attend(spanstep_kv* kv, const spanstep_view* queries, double scale,
                                   const spanstep_view* out) {
  return with_cache(
      kv, [&](KvCache& c) { c.attend(view_of(queries, "queries"), scale, view_of(out, "out")); });
}

spanstep_status spanstep_kv_attend_part(spanstep_kv* kv, const spanstep_view* queries, double scale,
                                        int64_t first_token, int64_t token_count,
                                        const spanstep_view* out,
                                        const spanstep_view* log_sum_exp) {
  return with_cache(kv, [&](KvCache& c) {
    c.attend_part(view_of(queries, "queries"), scale, first_token, token_count, view_of(out, "out"),
                  optional_view(log_sum_exp, "log_sum_exp"));
  });
}

spanstep_status spanstep_kv_extend_within(spanstep_kv* kv, const spanstep_view* queries,
                                          const spanstep_view* keys, const spanstep_view* values,
                                          double scale, const spanstep_kv_range* ranges,
                                          const spanstep_view* out,
                                          const spanstep_view* log_sum_exp) {
  return with_cache(kv, [&](KvCache& c) {
    const View given = view_of(queries, "queries");
    c.extend_within(given, view_of(keys, "keys"), view_of(values, "values"), scale,
                    ranges_for(given, ranges), view_of(out, "out"),
                    optional_view(log_sum_exp, "log_sum_exp"));
  });
}

spanstep_status spanstep_kv_attend_within(spanstep_kv* kv, const spanstep_view* queries,
                                          double scale, const spanstep_kv_range* ranges,
                                          const spanstep_view* out,
                                          const spanstep_view* log_sum_exp) {
  return with_cache(kv, [&](KvCache& c) {
    const View given = view_of(queries, "queries");
    c.attend_within(given, scale, ranges_for(given, ranges), view_of(out, "out"),
                    optional_view(log_sum_exp, "log_sum_exp"));
  });
}

spanstep_status spanstep_kv_erase(spanstep_kv* kv, spanstep_kv_range range) {
  return with_cache(kv, [&](KvCache& c) { c.erase({range.first, range.end}); });
}

spanstep_status spanstep_kv_read(spanstep_kv* kv, int64_t first_token, const spanstep_view* keys,
                                 const spanstep_view* values) {
  return with_cache(kv, [&](KvCache& c) {
    c.read(first_token, view_of(keys, "keys"), view_of(values, "values"));
  });
}

spanstep_status spanstep_kv_truncate(spanstep_kv* kv, int64_t tokens) {
  return with_cache(kv, [&](KvCache& c) { c.truncate(tokens); });
}

spanstep_status spanstep_kv_tokens(const spanstep_kv* kv, int64_t* tokens) {
  return with_cache(kv, [&](const KvCache& c) { required(tokens, "tokens") = c.tokens(); });
}

spanstep_status spanstep_kv_bytes(const spanstep_kv* kv, int64_t* bytes) {
  return with_cache(kv, [&](const KvCache& c) { required(bytes, "bytes") = c.bytes(); });
}

spanstep_status spanstep_kv_allocated_bytes(const spanstep_kv* kv, int64_t* bytes) {
  return with_cache(kv, [&](const KvCache& c) { required(bytes, "bytes") = c.allocated_bytes(); });
}

spanstep_status spanstep_kv_save(const spanstep_kv* kv, const char* path) {
  return with_cache(kv, [&](const KvCache& c) { c.save(path_from(path)); });
}

spanstep_status spanstep_kv_load(spanstep_kv* kv, const char* path) {
  return with_cache(kv, [&](KvCache& c) { c.load(path_from(path)); });
}

spanstep_status spanstep_kv_saved_bytes(const spanstep_kv* kv, int64_t* bytes) {
  return with_cache(kv, [&](const KvCache& c) {
    required(bytes, "bytes") = static_cast<int64_t>(c.saved_bytes());
  });
}

spanstep_status spanstep_kv_save_memory(const spanstep_kv* kv, void* memory, int64_t bytes) {
  return with_cache(kv, [&](const KvCache& c) { c.save(bytes_of(memory, bytes, "memory")); });
}

spanstep_status spanstep_kv_load_memory(spanstep_kv* kv, const void* memory, int64_t bytes) {
  return with_cache(
      kv, [&](KvCache& c) { c.load(bytes_of(const_cast<void*>(memory), bytes, "memory")); });
}
