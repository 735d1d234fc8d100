#include <cstring>

#include "support/c_api.h"
#include "support/tensor.h"

namespace test {
namespace {

/// One rank, which notes its largest message and can be made to fail.
struct Loopback {
  static int pass(void* host, int64_t bytes) {
    auto& self = *static_cast<Loopback*>(host);
    self.largest = std::max(self.largest, bytes);
    return self.result;
  }

  spanstep_transport transport() {
    return {[](void* host, const void* out, const int64_t* sizes, void* in, const int64_t*) {
              std::memcpy(in, out, *sizes);
              return pass(host, *sizes);
            },
            [](void* host, void*, const int64_t* sizes) { return pass(host, *sizes); },
            [](void* host, void*, int64_t bytes, int32_t) { return pass(host, bytes); },
            this,
            0,
            1};
  }

  int64_t largest = 0;
  int result = 0;
};

TEST_CASE("a host's transport gets no message larger than a bucket, and its failure is final") {
  Loopback loopback;
  spanstep_transport transport = loopback.transport();
  spanstep_optimizer* optimizer = nullptr;
  ok(spanstep_optimizer_create_sharded(&transport, R"({"bucket_bytes": 4096})", &optimizer));
  Values weights(5000);
  Values gradient(5000, 1);
  const spanstep_view w = spanstep_flat(weights.data(), SPANSTEP_F32, 5000);
  const spanstep_view g = spanstep_flat(gradient.data(), SPANSTEP_F32, 5000);
  ok(spanstep_optimizer_add_group(optimizer, R"({"rule": "adamw", "lr": 0.5})", nullptr));
  ok(spanstep_optimizer_add_param(optimizer, 0, "w", &w, nullptr));
  ok(spanstep_optimizer_set_grad(optimizer, 0, &g));
  ok(spanstep_optimizer_step(optimizer, nullptr, nullptr));
  CHECK(std::abs(mean(weights) + 0.5) < 1e-5);
  CHECK(loopback.largest == 4096);
  spanstep_shard shard = {};
  int64_t count = 0;
  ok(spanstep_optimizer_get_shards(optimizer, &shard, 1, &count));
  CHECK((count == 1 && shard.size[2] == 5000));

  // A rank that cancels tells the others through the transport.
  loopback.largest = 0;
  ok(spanstep_optimizer_cancel(optimizer, "its batch is missing"));
  CHECK(loopback.largest > 0);
  ok(spanstep_optimizer_step(optimizer, nullptr, nullptr));

  loopback.result = 17;
  refused(spanstep_optimizer_step(optimizer, nullptr, nullptr), "returned 17", SPANSTEP_IO_ERROR);
  loopback.result = 0;
  refused(spanstep_optimizer_step(optimizer, nullptr, nullptr), "has failed", SPANSTEP_IO_ERROR);
  spanstep_optimizer_destroy(optimizer);

  refused(spanstep_optimizer_create_sharded(&transport, R"({"bucket_bytes": 3e9})", &optimizer),
          "bucket_bytes is 3000000000");
  transport.rank = 1;
  refused(spanstep_optimizer_create_sharded(&transport, nullptr, &optimizer), "rank is 1");
  transport.broadcast = nullptr;
  refused(spanstep_optimizer_create_sharded(&transport, nullptr, &optimizer), "null pointer");
}

TEST_CASE("the plan and the stateless call on shards work from C") {
  const auto rule =
      create(spanstep_rule_create, spanstep_rule_destroy, R"({"rule": "rmnp", "lr": 1})");
  Values weights(400 * 16);
  Values gradient(weights.size(), 1);
  const spanstep_view w = spanstep_matrix(weights.data(), SPANSTEP_F32, 400, 16);
  const spanstep_view g = spanstep_matrix(gradient.data(), SPANSTEP_F32, 400, 16);
  const spanstep_rule* rules = rule.get();
  int64_t count = 0;
  ok(spanstep_plan_shards(&rules, &w, 1, 3, nullptr, 0, &count));
  REQUIRE(count == 3);
  std::vector<spanstep_shard> shards(count);
  refused(spanstep_plan_shards(&rules, &w, 1, 3, shards.data(), 2, &count), "there are 3 shards");
  ok(spanstep_plan_shards(&rules, &w, 1, 3, shards.data(), count, &count));
  for (const spanstep_shard& shard : shards) {
    spanstep_view own_w = {};
    spanstep_view own_g = {};
    ok(spanstep_shard_view(&shard, &w, &own_w));
    ok(spanstep_shard_view(&shard, &g, &own_g));
    std::vector<char> memory(1 << 20);
    std::vector<char> scratch(1 << 20);
    spanstep_state state = {};
    ok(spanstep_rule_state(rules, &own_w, memory.data(), std::ssize(memory), &state));
    spanstep_update_options options = SPANSTEP_UPDATE_DEFAULTS;
    options.shard = &shard;
    ok(spanstep_rule_update(rules, &own_w, &own_g, &state, scratch.data(), std::ssize(scratch), 1,
                            &options));
  }
  // Unit rows, times the root of the whole matrix's 400 / 16.
  CHECK(distance(weights, Values(weights.size(), -0.25F * 5)) < 1e-4);
}

}  // namespace
}  // namespace test
