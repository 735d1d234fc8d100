// The size of the ensmallen adapter's steps, whatever the batch and the version of ensmallen.
#include <spanstep/ensmallen.h>

#include <cstdio>

namespace {

/// 97 samples, so that the last batch of 32 is short. Under AdamW every step is one `lr` long.
struct Slope {
  [[nodiscard]] static std::size_t NumFunctions() { return 97; }
  static void Shuffle() {}
  static double Evaluate(const arma::mat& x, std::size_t /*first*/, std::size_t /*count*/) {
    return x(0);
  }
  static void Gradient(const arma::mat& /*x*/, std::size_t /*first*/, arma::mat& gradient,
                       std::size_t /*count*/) {
    gradient.ones(1, 1);
  }
};

bool is_at(const arma::mat& x, double expected, const char* after) {
  std::printf("%g after %s\n", x(0), after);
  return std::abs(x(0) - expected) < 1e-8;
}

}  // namespace

int main() {
  using spanstep::ensmallen::Update;
  arma::mat x(1, 1, arma::fill::zeros);
  const Update update(spanstep::AdamW{.lr = 0.01}, x);
  Slope slope;
  spanstep::ensmallen::SGD<> sgd(1, 32, 97, -1, false, update);
  sgd.Optimize(slope, x);
  bool holds = is_at(x, -0.04, "an epoch");

  sgd.StepSize() = 0.5;
  using Policy =
      std::remove_reference_t<decltype(sgd.UpdatePolicy())>::Policy<arma::mat, arma::mat>;
  Policy(sgd.UpdatePolicy(), 1, 1)
      .Update(x, sgd.StepSize() / 32, arma::mat(1, 1, arma::fill::ones));
  holds &= is_at(x, -0.045, "a step as ensmallen 3.10 asks for it");
  return holds ? 0 : 1;
}
