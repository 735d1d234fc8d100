#include "demo/pass.h"

#include "common/chart.h"
#include "support/catch.h"

namespace demo {
namespace {

constexpr Shape kSmall = {.layers = 2, .width = 6, .heads = 2, .context = 5};

TEST_CASE("the backward pass agrees with finite differences for every weight") {
  const std::array<std::string_view, 2> windows = {"to be,", "or \xFFot"};
  Weights<double> weights(kSmall);
  Weights<double> gradients(kSmall);
  weights.randomize(1);
  for (auto& tensor : weights.tensors) {
    if (tensor.kind == Kind::gain) tensor.values.row(0).setLinSpaced(0.5, 1.5);
  }
  Pass<double> pass(kSmall);
  pass.forward(weights, windows);
  pass.backward(weights, 0.5, gradients);
  for (std::size_t t = 0; t < weights.tensors.size(); ++t) {
    Matrix<double>& values = weights.tensors[t].values;
    Matrix<double> slopes = values;
    for (Eigen::Index i = 0; i < values.size(); ++i) {
      const double center = values(i);
      values(i) = center + 1e-6;
      const double above = pass.forward(weights, windows);
      values(i) = center - 1e-6;
      slopes(i) = 0.5 * (above - pass.forward(weights, windows)) / 2e-6;
      values(i) = center;
    }
    INFO(weights.tensors[t].name);
    CHECK((slopes - gradients.tensors[t].values).norm() < 1e-6 * slopes.norm());
  }
}

TEST_CASE("no byte sees the bytes after it") {
  Weights<double> weights(kSmall);
  weights.randomize(2);
  const auto last_layer = [&](std::string_view window) {
    Matrix<double> qkv;
    Pass<double>(kSmall).forward(weights, std::span(&window, 1), [&](const double* data, double*) {
      qkv = Eigen::Map<const Matrix<double>>(data, 5, 18);
    });
    return qkv;
  };
  const Matrix<double> change = last_layer("abcdef") - last_layer("abcXYZ");
  CHECK(change.topRows(3).norm() == 0);
  CHECK(change.row(3).norm() > 0);
}

TEST_CASE("a chart keeps any text as text") {
  const std::string svg =
      bench::line_chart("<b>&'\xC3\xA9\xFF\x01", {{"x", "y", {{"a<", {{0, 1}, {1, NAN}}}}}});
  CHECK(svg.find(">&#60;b&#62;&#38;&#39;\xC3\xA9&#xFFFD;&#xFFFD;<") != std::string::npos);
  CHECK(svg.find(">a&#60;<") != std::string::npos);
  CHECK(svg.find("nan") == std::string::npos);
}

}  // namespace
}  // namespace demo
