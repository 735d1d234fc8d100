// mlpack 4.7 trains two networks on its default matrices of double, and ensmallen minimizes a plain
// function in float, with spanstep as the optimizer.
#include <mlpack/core.hpp>
#include <mlpack/methods/ann.hpp>
// After mlpack, so that it knows the layers.
#include <spanstep/ensmallen.h>

#include "fashion_mnist.h"

namespace {

using Network = mlpack::FFN<>;

Network make_network(bool is_mlp) {
  Network network;
  if (is_mlp) {
    network.Add<mlpack::Linear>(kHidden);
    network.Add<mlpack::ReLU>();
    network.Add<mlpack::Linear>(kHidden);
  } else {
    network.Add<mlpack::Convolution>(8, 4, 4, 4, 4);
  }
  network.Add<mlpack::ReLU>();
  network.Add<mlpack::Linear>(kClasses);
  network.Add<mlpack::LogSoftMax>();
  network.InputDimensions() = {28, 28};
  network.Reset();
  mlpack::RandomSeed(1);
  network.Parameters().randn() *= 0.05;
  return network;
}

struct Data {
  Data(const Images& images, int count)
      : pixels(arma::conv_to<arma::mat>::from(arma::fmat(images.pixels, kPixels, count))),
        labels(arma::conv_to<arma::mat>::from(arma::fmat(images.labels, 1, count))) {}

  arma::mat pixels;
  arma::mat labels;
};

/// An ensmallen callback that keeps the losses and times the updates.
struct Watch {
  template <class Sgd, class Function>
  void Evaluate(Sgd& /*sgd*/, Function& /*network*/, const arma::mat& /*weights*/, double loss) {
    losses.push_back(static_cast<float>(loss));
    spent -= seconds();
  }

  template <class Sgd, class Function>
  void StepTaken(Sgd& /*sgd*/, Function& /*network*/, const arma::mat& /*weights*/) {
    spent += seconds();
  }

  std::vector<float> losses;
  double spent = 0;
};

template <class Update>
Watch train(Network& network, const Update& update, double step_size, const Data& data, int steps) {
  using Sgd = std::conditional_t<std::is_same_v<Update, ens::AdamUpdate>, ens::SGD<ens::AdamUpdate>,
                                 spanstep::ensmallen::SGD<>>;
  Sgd sgd(step_size, kBatch, steps * kBatch, -1, false, update);
  Watch watch;
  network.Train(data.pixels, data.labels, sgd, watch);
  return watch;
}

bool report(const char* name, Network& network, const Watch& watch, const Data& test) {
  arma::mat scores;
  network.Predict(test.pixels, scores);
  const auto right = static_cast<int>(arma::accu(arma::index_max(scores) == test.labels));
  return report_run(name, right, watch.spent, static_cast<int>(watch.losses.size())) != 0;
}

bool compare(bool is_mlp, const Data& data, const Data& test, int steps) {
  using spanstep::ensmallen::Update;
  puts(is_mlp ? "An MLP" : "A convolutional network");
  const spanstep::AdamW adam = {.eps_mode = spanstep::EpsMode::raw};  // As in ensmallen.
  const auto update_for = [&](Network& network, const spanstep::Rule& hidden) {
    return Update({hidden, adam}, network.Parameters(), spanstep::ensmallen::parts_of(network));
  };
  std::array networks = {make_network(is_mlp), make_network(is_mlp), make_network(is_mlp),
                         make_network(is_mlp)};
  // From 3.10 on, ensmallen divides its own rules' step size by the batch's.
  const double own_rate = ENS_VERSION_MAJOR < 3 ? 1e-3 : 1e-3 * int{kBatch};
  const Watch theirs = train(networks[0], ens::AdamUpdate(), own_rate, data, steps);
  const Watch ours = train(networks[1], update_for(networks[1], adam), 1, data, steps);
  const Update muon = update_for(networks[2], spanstep::Muon{});
  const Watch with_muon = train(networks[2], muon, 1, data, steps);
  const bool learned = report("ensmallen Adam", networks[0], theirs, test) &&
                       report("spanstep AdamW", networks[1], ours, test) &&
                       report_gap(ours.losses.data(), theirs.losses.data(), steps) != 0 &&
                       report("spanstep Muon", networks[2], with_muon, test);

  std::vector<std::byte> checkpoint(muon.optimizer().checkpoint_bytes({.weights = true}));
  muon.optimizer().save(checkpoint, {.weights = true});
  const Update resumed = update_for(networks[3], spanstep::Muon{});
  resumed.optimizer().load(checkpoint, {.weights = true});
  train(networks[2], muon, 1, data, 10);
  train(networks[3], resumed, 1, data, 10);
  return learned && report_resume(arma::all(arma::vectorise(networks[2].Parameters() ==
                                                            networks[3].Parameters()))
                                      ? 1
                                      : 0) != 0;
}

/// A plain function, whose minimum is at 3, with dense or sparse gradients.
template <class Gradients>
struct Bowl {
  [[nodiscard]] std::size_t NumFunctions() const { return 1; }
  void Shuffle() {}
  float Evaluate(const arma::fmat& x, std::size_t /*first*/, std::size_t /*count*/) {
    return arma::accu(arma::square(x - 3)) / 2;
  }
  void Gradient(const arma::fmat& x, std::size_t /*first*/, Gradients& gradient,
                std::size_t /*count*/) {
    gradient = arma::fmat(x - 3);
  }

  bool minimize() {
    arma::fmat x(4, 5);
    spanstep::ensmallen::SGD<> sgd(1, 1, 200, -1, false,
                                   {spanstep::Sgd{.lr = 0.1, .momentum = 0.5}, x});
    const float least = sgd.Optimize<Bowl, arma::fmat, Gradients>(*this, x);
    printf("a plain function in float falls to %g\n", least);
    return arma::abs(x - 3).max() < 1e-5F;
  }
};

}  // namespace

int main(int argc, char** argv) {
  const int steps = step_count(argc, argv);
  const Data data(read_images("train", kTrainImages), kTrainImages);
  const Data test(read_images("t10k", kTestImages), kTestImages);
  return Bowl<arma::fmat>().minimize() && Bowl<arma::sp_fmat>().minimize() &&
                 compare(true, data, test, steps) && compare(false, data, test, steps)
             ? 0
             : 1;
}
