// mlpack 4.7 trains the MLP on float matrices, with spanstep as an ensmallen update policy.
#include <spanstep/spanstep.h>

#include <mlpack/core.hpp>
#include <mlpack/methods/ann.hpp>

#include "fashion_mnist.h"

namespace {

/// mlpack keeps all parameters in one column: for each layer a column-major [out, in] matrix, then
/// its bias. The step size is the `lr_scale`, so set it to 1.
struct SpanstepUpdate {
  spanstep::Rule hidden;
  spanstep::Rule rest;

  template <class Parameters, class Gradient>
  class Policy {
   public:
    Policy(const SpanstepUpdate& rules, std::size_t /*rows*/, std::size_t /*columns*/)
        : groups_{optimizer_.add_group(rules.hidden), optimizer_.add_group(rules.rest)} {}

    void Update(Parameters& parameters, double step_size, const Gradient& gradient) {
      std::int64_t start = 0;
      for (int index = 0; index < 2 * kLayers; ++index) {
        const std::int64_t out = kWidths[index / 2 + 1];
        const auto part = [&](auto* all) {
          return index % 2 == 0
                     ? spanstep::matrix(all + start, kWidths[index / 2], out).transposed()
                     : spanstep::flat(all + start, out);
        };
        if (index == optimizer_.param_count()) {
          optimizer_.add(groups_, std::to_string(index), part(parameters.memptr()), {},
                         out == kClasses ? spanstep::Role::partner : spanstep::Role::by_shape);
        }
        optimizer_.set_grad(spanstep::ParamId(index), part(gradient.memptr()));
        start += part(parameters.memptr()).size();
      }
      optimizer_.step({.lr_scale = step_size});
    }

   private:
    // One thread: the BLAS under mlpack has its own, which still spin on the other cores.
    spanstep::Optimizer optimizer_{{.threads = 1}};
    spanstep::RecipeGroups groups_;
  };
};

/// An ensmallen callback that keeps the losses, times the updates, and lowers the step size.
struct Watch {
  template <class Sgd, class Network>
  void Evaluate(Sgd& /*sgd*/, Network& /*network*/, const arma::fmat& /*weights*/, double loss) {
    losses.push_back(static_cast<float>(loss));
    start = seconds();
  }

  template <class Sgd, class Network>
  void StepTaken(Sgd& sgd, Network& /*network*/, const arma::fmat& /*weights*/) {
    spent += seconds() - start;
    sgd.StepSize() = step_size * spanstep::LinearSchedule{.total_steps = steps}(std::ssize(losses));
  }

  int steps;
  double step_size;
  std::vector<float> losses = {};
  double start = 0;
  double spent = 0;
};

template <class Update>
bool train(const char* name, const Update& update, const Images& images, const Images& test,
           Watch&& watch, std::vector<float>& losses) {
  mlpack::FFN<mlpack::NegativeLogLikelihoodType<arma::fmat>, mlpack::RandomInitialization,
              arma::fmat>
      network;
  for (int l = 0; l < kLayers; ++l) {
    if (l > 0) network.Add<mlpack::ReLU>();
    network.Add<mlpack::Linear>(kWidths[l + 1]);
  }
  network.Add<mlpack::LogSoftMax>();
  network.Reset(kPixels);
  network.Parameters().zeros();
  for (int l = 0, start = 0; l < kLayers; start += (kWidths[l] + 1) * kWidths[l + 1], ++l) {
    first_weights(network.Parameters().memptr() + start, l);
  }

  ens::SGD<Update> sgd(watch.step_size, kBatch, watch.steps * kBatch, -1, false, update);
  network.Train(arma::fmat(images.pixels, kPixels, kTrainImages),
                arma::fmat(images.labels, 1, kTrainImages), sgd, watch);
  losses = watch.losses;

  arma::fmat scores;
  network.Predict(arma::fmat(test.pixels, kPixels, kTestImages), scores);
  int right = 0;
  for (int i = 0; i < kTestImages; ++i)
    right += best_class(scores.colptr(i)) == static_cast<int>(test.labels[i]) ? 1 : 0;
  return report_run(name, right, watch.spent, watch.steps) != 0;
}

}  // namespace

int main(int argc, char** argv) {
  const int steps = step_count(argc, argv);
  const Images images = read_images("train", kTrainImages);
  const Images test = read_images("t10k", kTestImages);
  const spanstep::AdamW adam = {.eps_mode = spanstep::EpsMode::raw};  // As in ensmallen.
  std::vector<float> theirs;
  std::vector<float> ours;
  const bool good =
      train("ensmallen Adam", ens::AdamUpdate(), images, test, {steps, 1e-3}, theirs) &&
      train("spanstep AdamW", SpanstepUpdate{adam, adam}, images, test, {steps, 1}, ours) &&
      report_gap(ours.data(), theirs.data(), steps) != 0 &&
      train("spanstep Muon", SpanstepUpdate{spanstep::Muon{}, adam}, images, test, {steps, 1},
            ours) &&
      train("spanstep RMNP", SpanstepUpdate{spanstep::Rmnp{}, adam}, images, test, {steps, 1},
            ours);
  return good ? 0 : 1;
}
