// The stored form of a KV cache. docs/kv-cache.md specifies it.
#pragma once

#include "base/files.h"
#include "kv/layer.h"

namespace spanstep::internal::kv {

std::int64_t saved_bytes(const KvLayer& layer);
void save(const KvLayer& layer, Sink& sink);

/// Of either version, into a layer that is still empty.
void load(KvLayer& layer, const Source& source);

/// The size of a page in version 1, which has places for the sinks too.
std::int64_t version1_page_bytes(const PageFormat& format, std::int64_t page_tokens);

/// Moves the codes, scales and means of such a page into a new one, which holds its last tokens.
void import_version1_page(const PageFormat& format, std::int64_t page_tokens,
                          const std::byte* stored, const Page& page);

}  // namespace spanstep::internal::kv
