#include "support/exact.h"

#include <algorithm>
#include <cmath>
#include <valarray>

namespace test {
namespace {

using namespace spanstep;
using Array = std::valarray<double>;

double norm(const Array& x) { return std::sqrt((x * x).sum()); }

Array ema(const Array& x, const Array& y, double beta) { return beta * x + (1 - beta) * y; }

Array ratio(Array above, const Array& below) {
  for (std::size_t i = 0; i < above.size(); ++i) above[i] = below[i] == 0 ? 0 : above[i] / below[i];
  return above;
}

Array through_bf16(const Array& x) {
  return x.apply([](double value) { return double{to_float(to_bf16(static_cast<float>(value)))}; });
}

/// [rows, depth] times [depth, columns], where the second may be given transposed.
Array product(const Array& a, const Array& b, std::size_t rows, std::size_t depth,
              bool b_transposed) {
  const std::size_t columns = b.size() / depth;
  Array out(rows * columns);
  for (std::size_t i = 0; i < rows; ++i) {
    for (std::size_t k = 0; k < depth; ++k) {
      for (std::size_t j = 0; j < columns; ++j) {
        out[i * columns + j] +=
            a[i * depth + k] * b[b_transposed ? j * depth + k : k * columns + j];
      }
    }
  }
  return out;
}

Array polynomial_step(const Array& x, std::size_t rows, const std::array<double, 3>& p) {
  const Array gram = product(x, x, rows, x.size() / rows, true);
  const Array once = product(gram, x, rows, rows, false);
  return p[0] * x + p[1] * once + p[2] * product(gram, once, rows, rows, false);
}

class Exact {
 public:
  Exact(const Shape& shape, const Values& start)
      : w(start.size()),
        m_(start.size()),
        v_(start.size()),
        columns_(shape.back()),
        rows_(shape.size() > 1 ? shape[shape.size() - 2] : 1) {
    std::ranges::copy(start, std::begin(w));
  }

  void step(const Rule& rule, const Values& gradient) {
    g_.resize(gradient.size());
    std::ranges::copy(gradient, std::begin(g_));
    ++t_;
    std::visit([&](const auto& options) { update(options); }, rule);
  }

  Array w;

 private:
  template <class Options>
  void descend(const Options& rule, const Array& u) {
    w = (1 - rule.lr * rule.weight_decay) * w - rule.lr * u;
  }

  template <class Adam>
  void advance_moments(const Adam& rule) {
    m_ = ema(m_, g_, rule.beta1);
    v_ = ema(v_, g_ * g_, rule.beta2);
  }

  /// Replaces each block of `x`, cut short at the edges, by `change(block, rows, columns, place)`.
  template <class Change>
  Array by_blocks(Array x, std::size_t height, std::size_t width, Change change) const {
    for (std::size_t matrix = 0; matrix < x.size(); matrix += rows_ * columns_) {
      for (std::size_t row = 0; row < rows_; row += height) {
        for (std::size_t column = 0; column < columns_; column += width) {
          const std::size_t rows = std::min(height, rows_ - row);
          const std::size_t columns = std::min(width, columns_ - column);
          const std::gslice place(matrix + row * columns_ + column, {rows, columns}, {columns_, 1});
          x[place] = change(Array(x[place]), static_cast<double>(rows),
                            static_cast<double>(columns), place);
        }
      }
    }
    return x;
  }

  void update(const AdamW& rule) {
    if (rule.decay_mode == DecayMode::coupled) g_ += rule.weight_decay * w;
    advance_moments(rule);
    const double c1 = rule.bias_correction ? 1 - std::pow(rule.beta1, t_) : 1;
    const double c2 = rule.bias_correction ? 1 - std::pow(rule.beta2, t_) : 1;
    const double eps = rule.eps_mode == EpsMode::raw ? rule.eps : rule.eps * std::sqrt(c2);
    const double step_size = rule.lr * std::sqrt(c2) / c1;
    if (rule.decay_mode == DecayMode::lr) w *= 1 - rule.lr * rule.weight_decay;
    if (rule.decay_mode == DecayMode::step_size) w *= 1 - step_size * rule.weight_decay;
    w -= step_size * ratio(m_, std::sqrt(v_) + eps);
  }

  void update(const Muon& rule) {
    m_ = ema(m_, g_, rule.momentum);
    const auto orthogonalize = [&](Array x, double rows, double columns, const std::gslice&) {
      x /= norm(x) + 1e-7;
      for (std::int64_t i = 0; i < rule.ns_steps; ++i) {
        x = polynomial_step(x, static_cast<std::size_t>(rows), {3.4445, -4.7750, 2.0315});
      }
      return Array(x * std::sqrt(std::max(1.0, rows / columns)));
    };
    descend(rule, by_blocks(ema(m_, g_, rule.momentum), rows_ / rule.head_splits, columns_,
                            orthogonalize));
  }

  void update(const TiledMuon& rule) {
    m_ = ema(m_, g_, rule.momentum);
    const auto orthogonalize = [&](Array x, double rows, double columns, const std::gslice&) {
      x /= std::max({norm(x), rule.eps, 1e-300});
      for (std::int64_t i = 0; i < rule.ns_steps; ++i) {
        x = polynomial_step(x, static_cast<std::size_t>(rows), {1.5, -0.5, 0});
      }
      return Array(x * std::sqrt(rows / columns));
    };
    descend(rule, by_blocks(m_, rule.tile_size, rule.tile_size, orthogonalize));
  }

  void update(const Rmnp& rule) {
    m_ = ema(m_, g_, rule.beta);
    const auto normalize = [&](const Array& x, double, double columns, const std::gslice&) {
      const double scale = std::max(1.0, std::sqrt(static_cast<double>(rows_) / columns));
      return Array(x * scale / std::max(norm(x), 1e-12));
    };
    descend(rule, by_blocks(ema(m_, g_, rule.momentum), 1, columns_, normalize));
  }

  void update(const RowBlendAdamW& rule) {
    advance_moments(rule);
    const Array v = v_ / (1 - std::pow(rule.beta2, t_));
    const Array direction = ratio(m_ / (1 - std::pow(rule.beta1, t_)), std::sqrt(v) + rule.eps);
    const double ramp =
        std::min(1.0, t_ / std::max(1.0, static_cast<double>(rule.row_blend_warmup_steps)));
    const auto blend = [&](const Array& d, double, double columns, const std::gslice& place) {
      const Array m = m_[place];
      Array logs = v[place];
      for (double& x : logs) x = std::log(std::max({x, rule.eps * rule.eps, 1e-76}));
      const double sigma = norm(logs - logs.sum() / columns) / std::sqrt(columns);
      const Array a = m * norm(d) / std::max(norm(m), 1e-12);
      return Array(d + rule.row_blend * ramp / (1 + sigma) * (a - d));
    };
    descend(rule, by_blocks(direction, 1, columns_, blend));
  }

  struct Entry {
    double priority;
    Array first;
    Array second;
  };

  template <class Options>
  void offer(const Options& rule) {
    const Entry entry = {norm(g_), through_bf16(m_), through_bf16(v_)};
    if (std::ssize(buffer_) < rule.buffer_capacity) {
      buffer_.push_back(entry);
    } else if (Entry& least = *std::ranges::min_element(buffer_, {}, &Entry::priority);
               entry.priority > least.priority) {
      least = entry;
    }
    for (Entry& kept : buffer_) kept.priority *= rule.decay_lambda;
  }

  [[nodiscard]] Array buffer_sum(Array Entry::*moment) const {
    Array sum(w.size());
    for (const Entry& entry : buffer_) sum += entry.*moment;
    return sum;
  }

  void update(const AdamCM& rule) {
    advance_moments(rule);
    offer(rule);
    descend(rule,
            ratio(buffer_sum(&Entry::first), std::sqrt(buffer_sum(&Entry::second)) + rule.eps));
  }

  Array g_;
  Array m_;
  Array v_;
  std::vector<Entry> buffer_;
  std::size_t columns_;
  std::size_t rows_;
  double t_ = 0;
};

}  // namespace

Values exact_training(const Rule& rule, const Shape& shape, const Values& start,
                      const std::vector<Values>& gradients) {
  if (start.empty()) return {};
  Exact exact(shape, start);
  for (const Values& gradient : gradients) exact.step(rule, gradient);
  return {std::begin(exact.w), std::end(exact.w)};
}

Values exact_training(const Trial& trial) {
  std::vector<Values> gradients(trial.steps);
  for (int step = 0; step < trial.steps; ++step) gradients[step] = trial.gradient(step);
  return exact_training(trial.rule, trial.shape, trial.start(), gradients);
}

double tolerance_of(const Rule& rule) {
  // A buffer's entry may round to bf16 the other way than its exact value does.
  const bool has_buffer = std::visit(
      [](const auto& r) {
        return requires { r.buffer_capacity; };
      },
      rule);
  if (has_buffer) return 4e-3;
  return std::holds_alternative<Muon>(rule) ? 1e-3 : 5e-5;
}

bool imitates_bf16(const Rule& rule) {
  return std::visit(
      [](const auto& options) {
        if constexpr (requires { options.arithmetic; })
          return options.arithmetic == Arithmetic::bf16;
        return false;
      },
      rule);
}

}  // namespace test
