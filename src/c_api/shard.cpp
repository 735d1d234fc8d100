#include "c_api/shard.h"

#include <algorithm>

#include "c_api/optimizer.h"
#include "c_api/rule.h"
#include "shard/collective.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

namespace {

class HostTransport final : public Transport {
 public:
  explicit HostTransport(const spanstep_transport& host) : host_(host) {
    if (host.all_to_all == nullptr || host.all_gather == nullptr || host.broadcast == nullptr) {
      fail("the transport needs all_to_all, all_gather and broadcast, but one is a null pointer");
    }
  }

  [[nodiscard]] int rank() const override { return host_.rank; }
  [[nodiscard]] int ranks() const override { return host_.ranks; }

  void all_to_all(const std::byte* out, Sizes out_sizes, std::byte* in, Sizes in_sizes) override {
    check(host_.all_to_all(host_.host, out, out_sizes.data(), in, in_sizes.data()), "all_to_all");
  }
  void all_gather(std::byte* parts, Sizes sizes) override {
    check(host_.all_gather(host_.host, parts, sizes.data()), "all_gather");
  }
  void broadcast(std::span<std::byte> bytes, int root) override {
    check(host_.broadcast(host_.host, bytes.data(), std::ssize(bytes), root), "broadcast");
  }

 private:
  static void check(int result, std::string_view call) {
    if (result != 0) fail_as(ErrorCode::io, "the transport's ", call, " returned ", result);
  }

  spanstep_transport host_;
};

void give_shards(std::span<const Shard> shards, spanstep_shard* out, int64_t capacity,
                 int64_t* count) {
  required(count, "count");
  if (out != nullptr && capacity < std::ssize(shards)) {
    fail("capacity is ", capacity, ", but there are ", shards.size(), " shards");
  }
  *count = std::ssize(shards);
  for (std::size_t i = 0; out != nullptr && i < shards.size(); ++i) {
    out[i] = {shards[i].param, shards[i].rank, {}, {}, {}};
    std::ranges::copy(shards[i].whole, out[i].whole);
    std::ranges::copy(shards[i].first, out[i].first);
    std::ranges::copy(shards[i].size, out[i].size);
  }
}

}  // namespace

Shard c_api::from_c(const spanstep_shard& shard) {
  return {shard.param, shard.rank, std::to_array(shard.whole), std::to_array(shard.first),
          std::to_array(shard.size)};
}

spanstep_status c_api::create_sharded(
    const std::function<std::unique_ptr<Transport>()>& make_transport, const char* options,
    spanstep_optimizer** out) {
  return guarded([&] {
    if (out != nullptr) *out = nullptr;
    std::unique_ptr<Transport> transport = make_transport();
    OptimizerOptions parsed;
    Collective(*transport).run([&] {
      required(out, "out");
      parsed = parse_options(options, {});
    });
    *out = new spanstep_optimizer{Optimizer(std::move(transport), parsed)};
  });
}

spanstep_status spanstep_optimizer_create_sharded(const spanstep_transport* transport,
                                                  const char* options, spanstep_optimizer** out) {
  return create_sharded(
      [&] { return std::make_unique<HostTransport>(required(transport, "transport")); }, options,
      out);
}

spanstep_status spanstep_optimizer_cancel(const spanstep_optimizer* optimizer, const char* reason) {
  return with(optimizer, [&](const Optimizer& o) { o.cancel(reason == nullptr ? "" : reason); });
}

spanstep_status spanstep_optimizer_get_shards(const spanstep_optimizer* optimizer,
                                              spanstep_shard* shards, int64_t capacity,
                                              int64_t* count) {
  return with(optimizer,
              [&](const Optimizer& o) { give_shards(o.shards(), shards, capacity, count); });
}

spanstep_status spanstep_plan_shards(const spanstep_rule* const* rules,
                                     const spanstep_view* weights, int64_t params, int32_t ranks,
                                     spanstep_shard* shards, int64_t capacity, int64_t* count) {
  return guarded([&] {
    if (params < 0) fail("params is ", params, ", but must be at least 0");
    std::vector<ParamSpec> specs;
    for (int64_t i = 0; i < params; ++i) {
      const spanstep_rule& rule = required((&required(rules, "rules"))[i], "a rule");
      specs.push_back({rule.rule, view_of(&required(weights, "weights") + i, "weights"),
                       rule.options.precision});
    }
    give_shards(plan_shards(specs, ranks), shards, capacity, count);
  });
}

spanstep_status spanstep_shard_view(const spanstep_shard* shard, const spanstep_view* whole,
                                    spanstep_view* part) {
  return guarded([&] {
    required(part, "part") = to_c(from_c(required(shard, "shard")).of(view_of(whole, "whole")));
  });
}
