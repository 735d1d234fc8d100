#pragma once

#include <memory>

#include "demo/corpus.h"
#include "demo/pass.h"

namespace demo {

/// The transformer in float32. A batch is cut into fixed shards, which threads take, so results do
/// not depend on the number of threads. Losses are means, in nats per byte.
class Model {
 public:
  Model(const Shape& sizes, std::uint64_t seed, int threads);

  /// Also sets `gradients`.
  double learn(const Batch& batch);

  /// The hook may be called from several threads at once.
  double loss(const Batch& batch, const QkvHook<float>& hook = {});

  Shape shape;
  Weights<float> weights;
  Weights<float> gradients;

 private:
  struct Shard {
    Pass<float> pass;
    Weights<float> gradients;
  };

  template <class Work>
  double over_shards(const Batch& batch, Work work);

  int threads_;
  std::vector<Shard> shards_;
};

}  // namespace demo
