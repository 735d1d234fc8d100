#include "demo/model.h"

#include <numeric>
#include <stdexcept>

namespace demo {
namespace {

constexpr std::int64_t kShardWindows = 4;
constexpr std::int64_t kShards = 4;

}  // namespace

Model::Model(const Shape& sizes, std::uint64_t seed, int threads)
    : shape(sizes),
      weights(sizes),
      gradients(sizes),
      threads_(threads),
      shards_(kShards, {Pass<float>(sizes), gradients}) {
  if (shape.width % shape.heads != 0) throw std::runtime_error("--heads must divide --width");
  weights.randomize(seed);
}

template <class Work>
double Model::over_shards(const Batch& batch, Work work) {
  std::array<double, kShards> losses = {};
  std::array<std::exception_ptr, kShards> errors;
#pragma omp parallel for schedule(dynamic) num_threads(threads_)
  for (std::int64_t i = 0; i < kShards; ++i) {
    const std::size_t first = batch.size() * i / kShards;
    const std::size_t end = batch.size() * (i + 1) / kShards;
    try {
      losses[i] = work(shards_[i], std::span(batch).subspan(first, end - first));
    } catch (...) {
      errors[i] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return std::accumulate(losses.begin(), losses.end(), 0.0) /
         static_cast<double>(std::ssize(batch) * shape.context);
}

double Model::learn(const Batch& batch) {
  const float scale = 1 / static_cast<float>(std::ssize(batch) * shape.context);
  const double loss = over_shards(batch, [&](Shard& shard, auto windows) {
    const double sum = shard.pass.forward(weights, windows);
    shard.pass.backward(weights, scale, shard.gradients);
    return sum;
  });
#pragma omp parallel for schedule(dynamic) num_threads(threads_)
  for (std::size_t i = 0; i < gradients.tensors.size(); ++i) {
    gradients.tensors[i].values.setZero();
    for (const Shard& shard : shards_)
      gradients.tensors[i].values += shard.gradients.tensors[i].values;
  }
  return loss;
}

double Model::loss(const Batch& batch, const QkvHook<float>& hook) {
  return over_shards(batch, [&](Shard& shard, auto windows) {
    double sum = 0;
    for (std::size_t first = 0; first < windows.size(); first += kShardWindows) {
      const auto count = std::min<std::size_t>(kShardWindows, windows.size() - first);
      sum += shard.pass.forward(weights, windows.subspan(first, count), hook);
    }
    return sum;
  });
}

}  // namespace demo
