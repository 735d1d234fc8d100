// An optimizer for ensmallen, in float or double. Header-only, on the host's own ensmallen.
// Include mlpack's networks first to get `parts_of`.
#pragma once

#include <algorithm>
#include <ensmallen.hpp>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "spanstep/optimizer.h"

namespace spanstep::ensmallen {

/// The next values of the coordinates, which hold a parameter in row-major order.
struct Part {
  std::string name;
  std::vector<std::int64_t> shape;
  Axes axes = {};
  Role role = Role::partner;
};

namespace detail {

struct Undivided;

}  // namespace detail

/// The rules and the state, for `SGD` below. Copies share one optimizer, whose state lasts from one
/// `Optimize` to the next.
class Update {
 public:
  /// One rule for the coordinates as they are: a matrix whose rows are its fan-out, or a vector.
  template <class Real>
  Update(const Rule& rule, arma::Mat<Real>& coordinates,
         const OptimizerOptions& options = {.threads = 1})
      : Update({rule, rule}, coordinates, {whole(coordinates)}, options) {}

  /// The default is one thread, as the BLAS under Armadillo has its own, which spin between calls.
  template <class Real>
  Update(const RecipeRules& rules, arma::Mat<Real>& coordinates, std::vector<Part> parts,
         const OptimizerOptions& options = {.threads = 1})
      : optimizer_(std::make_shared<Optimizer>(options)), parts_(std::move(parts)) {
    const RecipeGroups groups = optimizer_->add_groups(rules.matrix, rules.partner);
    for_each_part(coordinates, [&](std::size_t i, const Array& weights) {
      optimizer_->add_array(parts_[i].role == Role::partner ? groups.partner : groups.matrix,
                            parts_[i].name, weights, parts_[i].axes);
    });
  }

  /// For checkpoints, reports and options. Its weights are the coordinates of the last update, or
  /// at first those of the constructor.
  [[nodiscard]] Optimizer& optimizer() const { return *optimizer_; }

 private:
  friend struct detail::Undivided;

  /// `expanded` is room for a sparse gradient.
  template <class Real, class Gradients>
  void step(arma::Mat<Real>& coordinates, const Gradients& gradient, double lr_scale,
            arma::Mat<typename Gradients::elem_type>& expanded) const {
    const arma::Mat<typename Gradients::elem_type>* dense = &expanded;
    if constexpr (arma::is_arma_sparse_type<Gradients>::value) {
      expanded = gradient;
    } else {
      dense = &gradient;
    }
    for_each_part(coordinates, [&](std::size_t i, const Array& part) {
      optimizer_->set_weights_array(ParamId(i), part);
    });
    for_each_part(*dense, [&](std::size_t i, const Array& part) {
      optimizer_->set_grad_array(ParamId(i), part);
    });
    optimizer_->step({.lr_scale = lr_scale});
  }

  template <class Real>
  static Part whole(const arma::Mat<Real>& coordinates) {
    const auto rows = static_cast<std::int64_t>(coordinates.n_rows);
    const auto columns = static_cast<std::int64_t>(coordinates.n_cols);
    return columns == 1 ? Part{"coordinates", {rows}} : Part{"coordinates", {columns, rows}, {{1}}};
  }

  template <class Real, class Visit>
  void for_each_part(const arma::Mat<Real>& all, Visit visit) const {
    const auto size_of_part = [](const Part& part) {
      return std::accumulate(part.shape.begin(), part.shape.end(), std::uint64_t{1},
                             std::multiplies<>());
    };
    std::uint64_t total = 0;
    for (const Part& part : parts_) total += size_of_part(part);
    if (total != all.n_elem) {
      throw Error(ErrorCode::invalid_argument,
                  "ensmallen: the parts have " + std::to_string(total) +
                      " values, but the coordinates or their gradient have " +
                      std::to_string(all.n_elem));
    }
    auto* next = const_cast<Real*>(all.memptr());
    for (std::size_t i = 0; i < parts_.size(); next += size_of_part(parts_[i++]))
      visit(i, Array(next, DTypeOf<Real>::value, parts_[i].shape));
  }

  std::shared_ptr<Optimizer> optimizer_;
  std::vector<Part> parts_;
};

/// A policy that reads the optimizer's own step size. From ensmallen 3.10 on, the one that is
/// passed to it has been divided by the batch's size.
struct detail::Undivided {
  template <class Coordinates, class Gradients>
  class Policy {
   public:
    Policy(const Undivided& parent, std::size_t /*rows*/, std::size_t /*columns*/)
        : parent_(parent) {}

    void Update(Coordinates& coordinates, double /*divided*/, const Gradients& gradient) {
      parent_.update.step(coordinates, gradient, *parent_.step_size, expanded_);
    }

   private:
    const Undivided& parent_;
    arma::Mat<typename Gradients::elem_type> expanded_;
  };

  Update update;
  const double* step_size = nullptr;
};

/// `ens::SGD` with spanstep's rules, under any version of ensmallen. The step size is the
/// `lr_scale`, so set it to 1; `Decay` changes it as usual.
template <class Decay = ens::NoDecay>
class SGD : public ens::SGD<detail::Undivided, Decay> {
 public:
  SGD(double step_size, std::size_t batch_size, std::size_t max_iterations, double least_gain,
      bool shuffles, const Update& update, const Decay& decay = Decay())
      : ens::SGD<detail::Undivided, Decay>(step_size, batch_size, max_iterations, least_gain,
                                           shuffles, {update}, decay) {
    this->UpdatePolicy().step_size = &this->StepSize();
  }
  SGD(const SGD&) = delete;
  SGD& operator=(const SGD&) = delete;
};

#if defined(MLPACK_METHODS_ANN_LAYER_LAYER_TYPES_HPP)

namespace detail {

template <class Matrix>
void add_parts(const std::vector<mlpack::Layer<Matrix>*>& layers, const std::string& prefix,
               std::vector<Part>& parts) {
  for (std::size_t i = 0; i < layers.size(); ++i) {
    mlpack::Layer<Matrix>* layer = layers[i];
    const std::string name = prefix + std::to_string(i) + '.';
    const auto size = static_cast<std::int64_t>(layer->WeightSize());
    auto out = static_cast<std::int64_t>(layer->OutputSize());
    std::int64_t count = 0;  // Of its matrix, which comes first.
    const auto* convolution = dynamic_cast<mlpack::Convolution<Matrix>*>(layer);
    if (const auto* nested = dynamic_cast<mlpack::MultiLayer<Matrix>*>(layer)) {
      const std::size_t before = parts.size();
      add_parts(nested->Network(), name, parts);
      if (parts.size() > before) continue;
    } else if (convolution != nullptr) {
      out = static_cast<std::int64_t>(convolution->Maps());
      count = static_cast<std::int64_t>(convolution->Weight().n_elem);
    } else if (dynamic_cast<mlpack::Linear<Matrix>*>(layer) != nullptr) {
      count = size - out;
    } else if (dynamic_cast<mlpack::LinearNoBias<Matrix>*>(layer) != nullptr) {
      count = size;
    }
    if (count > 0) {
      parts.push_back(convolution != nullptr
                          ? Part{name + "weight", {out, count / out}, {}, Role::by_shape}
                          : Part{name + "weight", {count / out, out}, {{1}}, Role::by_shape});
    }
    if (size > count) parts.push_back({name + (count > 0 ? "bias" : "values"), {size - count}});
  }
}

}  // namespace detail

/// The parts of an `mlpack::FFN` that has been `Reset`. The weights of linear and convolutional
/// layers take the matrix rule, but for the last, which is the head. All else takes the partner.
template <class Network>
std::vector<Part> parts_of(const Network& network) {
  std::vector<Part> parts;
  detail::add_parts(network.Network(), "", parts);
  const auto head = std::find_if(parts.rbegin(), parts.rend(),
                                 [](const Part& part) { return part.shape.size() > 1; });
  if (head != parts.rend()) head->role = Role::partner;
  return parts;
}

#endif

}  // namespace spanstep::ensmallen
