#include "support/exact.h"

#include <Eigen/Cholesky>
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

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// X <- function(X X^T) X
template <class Function>
Array apply_gram(Array values, std::size_t rows, Function function) {
  Eigen::Map<Matrix> given(&values[0], Eigen::Index(rows), Eigen::Index(values.size() / rows));
  // The step commutes with transposing, so the Gram matrix can be the smaller one.
  const bool tall = given.rows() > given.cols();
  Matrix x = tall ? Matrix(given.transpose()) : Matrix(given);
  const Matrix factor = function(Matrix(x * Matrix(x.transpose())));
  x = Matrix(factor * x);
  given = tall ? Matrix(x.transpose()) : x;
  return values;
}

Array polynomial_step(const Array& x, std::size_t rows, const std::array<double, 3>& p) {
  return apply_gram(x, rows, [&](const Matrix& gram) {
    Matrix factor = p[1] * gram + p[2] * Matrix(gram * gram);
    factor.diagonal().array() += p[0];
    return factor;
  });
}

Array rational_step(const Array& x, std::size_t rows, std::int64_t poles) {
  return apply_gram(x, rows, [&](const Matrix& gram) {
    const Matrix identity = Matrix::Identity(gram.rows(), gram.cols());
    const auto inverse = [&](double c) {
      return Matrix((gram + c * identity).ldlt().solve(identity));
    };
    if (poles == 1) return Matrix(1.23590 * identity + 0.0928294 * inverse(1.30857e-3));
    return Matrix(0.961940 * identity + 9.21883e-3 * inverse(1.89608e-5) +
                  0.185278 * inverse(9.18606e-3));
  });
}

/// sqrt(|X X^T|). As |X X^T|^2 is the sum of the elements of X times X X^T X, a step gives it.
double schatten4_norm(const Array& x, std::size_t rows) {
  return std::pow((x * polynomial_step(x, rows, {0, 1, 0})).sum(), 0.25);
}

NsStep polynomial(const NsCoefficients& coefficients, std::size_t step) {
  if (const auto& list = coefficients.list) return (*list)[std::min(step, list->size() - 1)];
  if (coefficients.preset == NsPreset::jordan || coefficients.preset == NsPreset::automatic)
    return {3.4445, -4.7750, 2.0315};
  const std::vector<NsStep> cubics = {{3.3656576, -3.3420992, 0},
                                      {2.5744352, -1.4957376, 0},
                                      {2.5368962, -1.4312570, 0},
                                      {2.4418906, -1.2764040, 0},
                                      {2.2230472, -0.9630650, 0}};
  if (coefficients.preset == NsPreset::cubic5) return cubics[std::min(step, cubics.size() - 1)];
  const std::vector<NsStep> paper = {{8.28721201814563, -23.595886519098837, 17.300387312530933},
                                     {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
                                     {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
                                     {3.3184196573706015, -2.488488024314874, 0.51004894012372},
                                     {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
                                     {1.891301407787398, -1.2679958271945868, 0.37680408948524835},
                                     {1.8750014808534479, -1.2500016453999487, 0.3750001645474248}};
  if (step >= paper.size()) return {1.875, -1.25, 0.375};
  return {paper[step][0] / 1.01, paper[step][1] / std::pow(1.01, 3),
          paper[step][2] / std::pow(1.01, 5)};
}

class Exact {
 public:
  Exact(const Shape& shape, const Values& start, double epsilon = 0x1p-23)
      : w(start.size()),
        m_(start.size()),
        v_(start.size()),
        third_(start.size()),
        epsilon_(epsilon),
        columns_(shape.back()),
        rows_(shape.size() > 1 ? shape[shape.size() - 2] : 1),
        is_flat_(shape.size() == 1) {
    std::ranges::copy(start, std::begin(w));
  }

  void step(const Rule& rule, const Values& gradient) {
    g_.resize(gradient.size());
    std::ranges::copy(gradient, std::begin(g_));
    ++t_;
    if (average_.size() == 0) average_ = w;
    std::visit(
        [&](const auto& options) {
          if (options.maximize) g_ = -g_;
          update(options);
          average_ = ema(average_, w, t_ == 1 ? 0 : options.average_decay.value_or(0));
        },
        rule);
    keep_only_state_of(rule);
  }

  void keep_only_state_of(const Rule& rule) {
    std::visit(
        [&]<class Options>(const Options& options) {
          if (!options.average_decay) average_.resize(0);
          if constexpr (std::is_same_v<Options, AdamW>) third_ *= options.amsgrad ? 1 : 0;
          if constexpr (std::is_same_v<Options, Muon>) v_ *= options.row_norm_beta ? 1 : 0;
          if constexpr (std::is_same_v<Options, RmsProp>) third_ *= options.centered ? 1 : 0;
          if constexpr (std::is_same_v<Options, RmsProp> || std::is_same_v<Options, Sgd>)
            m_ *= options.momentum != 0 ? 1 : 0;
        },
        rule);
  }

  [[nodiscard]] const Array& average(const Rule& rule) const {
    if (t_ > 0 && std::holds_alternative<ScheduleFreeAdamW>(rule)) return third_;
    return average_.size() == 0 ? w : average_;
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
    for (std::size_t i = 0; i < v_.size(); ++i)
      third_[i] = rule.amsgrad ? std::max(third_[i], v_[i]) : v_[i];
    const double next_c1 = rule.bias_correction ? 1 - std::pow(rule.beta1, t_ + 1) : 1;
    const Array m = rule.nesterov ? ema(m_ * c1 / next_c1, g_, rule.beta1) : m_;
    w -= step_size * ratio(m, std::sqrt(third_) + eps);
  }

  void update(const Muon& rule) {
    m_ = ema(m_, g_, rule.momentum);
    const auto orthogonalize = [&](Array x, double rows, double columns, const std::gslice& place) {
      const bool is_direct = is_direct_muon(rule);
      const bool is_schatten = is_direct || rule.normalization == NsNormalization::schatten4;
      x /= (is_schatten ? schatten4_norm(x, static_cast<std::size_t>(rows)) : norm(x)) + 1e-7;
      if (is_direct) x = rational_step(x, static_cast<std::size_t>(rows), rule.poles);
      for (std::int64_t i = 0; !is_direct && i < rule.ns_steps.value_or(5); ++i) {
        x = polynomial_step(x, static_cast<std::size_t>(rows), polynomial(rule.coefficients, i));
      }
      if (rule.row_norm_beta) {
        const double before = norm(x);
        for (std::size_t start = 0; start < x.size(); start += columns_) {
          const std::slice row(start, columns_, 1);
          double& mean = v_[place.start() + start];
          mean = std::lerp(std::pow(norm(x[row]), 2) / columns, mean, *rule.row_norm_beta);
          x[row] = Array(x[row]) / (std::sqrt(mean) + 1e-8);
        }
        x *= before / std::max(norm(x), 1e-300);
      }
      const std::array squared_scales = {std::max(1.0, rows / columns),
                                         0.04 * std::max(rows, columns), rows / columns};
      return Array(x * std::sqrt(squared_scales[static_cast<int>(rule.scale)]));
    };
    const Array u = by_blocks(rule.nesterov ? ema(m_, g_, rule.momentum) : m_,
                              rows_ / rule.head_splits, columns_, orthogonalize);
    for (std::size_t i = 0; i < w.size(); ++i) {
      const bool decays = !rule.cautious_decay || w[i] * u[i] >= 0;
      w[i] -= rule.lr * (u[i] + (decays ? rule.weight_decay * w[i] : 0));
    }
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

  void update(const Sgd& rule) {
    g_ += rule.weight_decay * w;
    m_ = t_ == 1 || rule.momentum == 0 ? g_ : Array(rule.momentum * m_ + (1 - rule.dampening) * g_);
    w -= rule.lr * (rule.nesterov ? Array(g_ + rule.momentum * m_) : m_);
  }

  void update(const Adafactor& rule) {
    const double beta = 1 - std::pow(t_, rule.beta2_decay);
    const double eps1 = rule.eps1.value_or(epsilon_);
    const auto rms = [](const Array& x) { return norm(x) / std::sqrt(x.size()); };
    // The running means by row and column are those of the running squares.
    v_ = ema(v_, g_ * g_, beta);
    const auto factored = [&](Array x, double rows, double columns, const std::gslice&) {
      Array of_rows(rows_);
      Array of_columns(columns_);
      for (std::size_t i = 0; i < x.size(); ++i) {
        of_rows[i / columns_] += x[i] / columns;
        of_columns[i % columns_] += x[i] / rows;
      }
      const double level = std::max(of_rows.sum() / rows, eps1);
      for (std::size_t i = 0; i < x.size(); ++i)
        x[i] = of_rows[i / columns_] * of_columns[i % columns_] / level;
      return x;
    };
    Array u = is_flat_ ? v_ : by_blocks(v_, rows_, columns_, factored);
    for (std::size_t i = 0; i < u.size(); ++i) u[i] = g_[i] / std::max(std::sqrt(u[i]), eps1);
    const double alpha = std::max(rule.eps2, rms(w)) * std::min(rule.lr, 1 / std::sqrt(t_));
    w = (1 - rule.lr * rule.weight_decay) * w - alpha / std::max(1.0, rms(u) / rule.d) * u;
  }

  void update(const RmsProp& rule) {
    g_ += rule.weight_decay * w;
    v_ = ema(v_, g_ * g_, rule.alpha);
    if (rule.centered) third_ = ema(third_, g_, rule.alpha);
    const double inner = rule.eps_in_sqrt ? rule.eps : 0;
    m_ = rule.momentum * m_ +
         ratio(g_, std::sqrt(v_ - third_ * third_ + inner) + (rule.eps - inner));
    w -= rule.lr * m_;
  }

  void update(const Adagrad& rule) {
    g_ += rule.weight_decay * w;
    v_ += g_ * g_;
    w -= rule.lr / (1 + (t_ - 1) * rule.lr_decay) *
         ratio(g_, std::sqrt(v_ + rule.initial_accumulator_value) + rule.eps);
  }

  void update(const Lion& rule) {
    const Array blend = ema(m_, g_, rule.beta1);
    m_ = ema(m_, g_, rule.beta2);
    descend(rule, ratio(blend, std::abs(blend)));
  }

  [[nodiscard]] double warmed(std::int64_t steps) const {
    return std::min(1.0, t_ / std::max(1.0, static_cast<double>(steps)));
  }

  void update(const AdEMAMix& rule) {
    advance_moments(rule);
    const double k = warmed(rule.warmup_steps);
    third_ = ema(third_, g_,
                 std::exp(1 / std::lerp(1 / std::log(rule.beta1), 1 / std::log(rule.beta3), k)));
    descend(rule, ratio(m_ / (1 - std::pow(rule.beta1, t_)) + k * rule.alpha * third_,
                        std::sqrt(v_ / (1 - std::pow(rule.beta2, t_))) + rule.eps));
  }

  /// In the paper's form, with z in `m_` and x in `third_`.
  void update(const ScheduleFreeAdamW& rule) {
    if (t_ == 1) m_ = third_ = w;
    const double rate = rule.lr * warmed(rule.warmup_steps);
    top_rate_ = std::max(top_rate_, rate);
    rate_squares_ += top_rate_ * top_rate_;
    v_ = ema(v_, g_ * g_, rule.beta2);
    m_ -= rate * (ratio(g_, std::sqrt(v_ / (1 - std::pow(rule.beta2, t_))) + rule.eps) +
                  rule.weight_decay * w);
    third_ = ema(m_, third_, top_rate_ * top_rate_ / rate_squares_);
    w = ema(third_, m_, rule.beta1);
  }

  /// That of `mean_size_kernel`.
  void update(const CustomRule& rule) {
    m_ = ema(m_, g_ * (1.0 + w), 0.8);
    v_ = ema(v_, std::abs(g_), 1 - 1 / t_);
    descend(rule, m_ / (v_ + 1e-3));
  }

  struct Entry {
    double priority;
    Array first;
    Array second;
  };

  template <class Options>
  void offer(const Options& rule, const Entry& entry) {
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
    offer(rule, {norm(g_), through_bf16(m_), through_bf16(v_)});
    descend(rule,
            ratio(buffer_sum(&Entry::first), std::sqrt(buffer_sum(&Entry::second)) + rule.eps));
  }

  void update(const CriticalMomenta& rule) {
    m_ = ema(m_, g_, rule.beta1);
    const Array a =
        m_ + buffer_sum(&Entry::first) / std::max(1.0, static_cast<double>(buffer_.size()));
    offer(rule, {norm(g_), m_, m_});
    v_ = ema(v_, a * a, rule.beta2);
    descend(rule, ratio(a / (1 - std::pow(rule.beta1, t_)),
                        std::sqrt(v_ / (1 - std::pow(rule.beta2, t_))) + rule.eps));
  }

  Array g_;
  Array m_;
  Array v_;
  Array third_;
  Array average_;  ///< Empty until it starts.
  double epsilon_;
  double top_rate_ = 0;
  double rate_squares_ = 0;
  std::vector<Entry> buffer_;
  std::size_t columns_;
  std::size_t rows_;
  bool is_flat_;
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

Doubles exact_doubles(const Trial& trial) {
  Exact exact(trial.shape, trial.start(), 0x1p-52);
  for (int step = 0; step < trial.steps; ++step) exact.step(trial.rule, trial.gradient(step));
  return {std::begin(exact.w), std::end(exact.w)};
}

ExactParam::ExactParam(const Shape& shape, const Values& start) : model_(Exact(shape, start)) {}

void ExactParam::step(const Rule& rule, const Values& gradient) {
  std::any_cast<Exact&>(model_).step(rule, gradient);
}

void ExactParam::keep_only_state_of(const Rule& rule) {
  std::any_cast<Exact&>(model_).keep_only_state_of(rule);
}

Values ExactParam::weights() const {
  const Array& w = std::any_cast<const Exact&>(model_).w;
  return {std::begin(w), std::end(w)};
}

Values ExactParam::average(const Rule& rule) const {
  const Array& average = std::any_cast<const Exact&>(model_).average(rule);
  return {std::begin(average), std::end(average)};
}

bool is_direct_muon(const Muon& rule) {
  const bool names_iteration = rule.ns_steps || rule.coefficients != NsCoefficients() ||
                               rule.normalization != NsNormalization::automatic ||
                               rule.arithmetic == Arithmetic::bf16;
  return rule.method == MuonMethod::direct ||
         (rule.method == MuonMethod::automatic && !names_iteration);
}

double tolerance_of(const Rule& rule) {
  // A buffer's entry may round to bf16 the other way than its exact value does.
  if (std::holds_alternative<AdamCM>(rule)) return 4e-3;
  const Muon* muon = std::get_if<Muon>(&rule);
  if (muon == nullptr) return 5e-5;
  return is_direct_muon(*muon) && muon->arithmetic != Arithmetic::f32 ? 0.01 : 1e-3;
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
