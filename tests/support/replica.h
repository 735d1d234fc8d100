// One rank's copy of a small model, or the single process that a sharded run must match.
#pragma once

#include <deque>

#include "support/ranks.h"
#include "support/trial.h"

namespace test {

struct Replica {
  /// Has the trial's rule, types and layouts, and shapes that get every kind of cut.
  Replica(spanstep::Optimizer empty, const Trial& setup)
      : trial(setup),
        optimizer(std::move(empty)),
        group(optimizer.add_group(trial.rule, trial.precision)) {
    for (const Shape& shape : {Shape{2, 1}, {0, 4}, {34, 34}, {7, 18, 37}, {166, 41}}) add(shape);
    const bool iterates = std::holds_alternative<spanstep::Muon>(trial.rule) ||
                          std::holds_alternative<spanstep::TiledMuon>(trial.rule);
    if (!iterates) add({2, 16501});
  }
  Replica(const Rank& rank, const Trial& setup)
      : Replica(rank.make_optimizer(setup.options), setup) {}
  explicit Replica(const Trial& setup) : Replica(spanstep::Optimizer(setup.options), setup) {}

  spanstep::ParamId add(const Shape& shape) {
    weights.emplace_back(shape, gaussian(count_of(shape), weights.size(), 0.05F), trial.weight_type,
                         trial.weight_layout);
    gradients.emplace_back(shape, Values(), trial.gradient_type, trial.gradient_layout);
    return optimizer.add(group, "w" + std::to_string(weights.size() - 1), weights.back().view,
                         gradients.back().view);
  }

  [[nodiscard]] Values gradient(std::size_t param, int step, int rank) const {
    const Values values =
        gaussian(weights[param].view.size(), 1000 * step + 10 * param + rank + 100,
                 step % 2 == 0 ? 0.02F : 0.1F);
    return trial.is_coarse || size_of(trial.gradient_type) == 2 ? coarse(values) : values;
  }

  /// Sets the gradients to the mean of those of the ranks [first, end).
  void backward(int step, int first, int end) {
    for (std::size_t param = 0; param < weights.size(); ++param) {
      Values mean = gradient(param, step, first);
      for (int rank = first + 1; rank < end; ++rank) {
        std::ranges::transform(mean, gradient(param, step, rank), mean.begin(), std::plus());
      }
      for (float& value : mean) value /= static_cast<float>(end - first);
      write(gradients[param].view, mean);
    }
  }
  void backward(int step, const Rank& rank) { backward(step, rank.index, rank.index + 1); }

  [[nodiscard]] Values values() const {
    Values all;
    for (const Tensor& tensor : weights) std::ranges::copy(tensor.values(), back_inserter(all));
    return all;
  }

  void copy_weights(const Replica& other) {
    for (std::size_t i = 0; i < weights.size(); ++i)
      write(weights[i].view, other.weights[i].values());
  }

  Trial trial;
  std::deque<Tensor> weights;
  std::deque<Tensor> gradients;
  spanstep::Optimizer optimizer;
  spanstep::GroupId group;
};

}  // namespace test
