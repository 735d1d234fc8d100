#pragma once

#include <spanstep/optimizer.h>

#include <cstring>
#include <deque>
#include <string>

#include "support/trial.h"

namespace test {

using Bytes = std::vector<std::byte>;

inline Bytes saved(const spanstep::Optimizer& optimizer,
                   const spanstep::SaveOptions& options = {}) {
  Bytes bytes(optimizer.checkpoint_bytes(options));
  optimizer.save(bytes, options);
  return bytes;
}

/// A safetensors file from its two parts.
inline Bytes safetensors_file(const std::string& header, std::span<const std::byte> data = {}) {
  const std::uint64_t length = header.size();
  Bytes bytes(8 + length + data.size());
  std::memcpy(bytes.data(), &length, 8);
  std::memcpy(bytes.data() + 8, header.data(), length);
  std::ranges::copy(data, bytes.begin() + 8 + std::ssize(header));
  return bytes;
}

/// Named parameters with constant gradients.
struct Network {
  void add(spanstep::GroupId group, const std::string& name, const Shape& shape,
           spanstep::DType dtype = spanstep::DType::f32) {
    const auto seed = std::uint64_t{static_cast<unsigned char>(name[0])};
    const Tensor& weights =
        tensors.emplace_back(shape, coarse(gaussian(count_of(shape), seed, 0.1F)), dtype);
    optimizer.add(group, name, weights.view,
                  tensors.emplace_back(shape, coarse(gaussian(count_of(shape), seed + 1))).view);
  }

  std::deque<Tensor> tensors;
  spanstep::Optimizer optimizer{{.threads = 1}};
};

/// The parameters of tests/data/checkpoint_v1.safetensors: one for every rule. Never change it.
inline Network version_1_network() {
  using namespace spanstep;
  Network network;
  const auto add = [&](const std::string& name, const Rule& rule, const Shape& shape,
                       DType dtype = DType::f32, Precision precision = {}) {
    network.add(network.optimizer.add_group(rule, precision), name, shape, dtype);
  };
  add("adamw", AdamW{}, {5});
  add("half.weight", AdamW{}, {2, 3}, DType::f16, {DType::bf16});
  add("muon", Muon{.ns_steps = 5}, {4, 3});
  add("normuon", Muon{.ns_steps = 5, .row_norm_beta = 0.9}, {2, 2, 3});
  add("tiled_muon", TiledMuon{}, {3, 3});
  add("rmnp", Rmnp{}, {2, 3});
  add("blend", RowBlendAdamW{}, {2, 3});
  add("cm", AdamCM{.buffer_capacity = 2}, {2, 2, 2});
  add("published_cm", CriticalMomenta{.buffer_capacity = 2}, {3});
  return network;
}

inline Network trained(int steps) {
  Network network = version_1_network();
  for (int step = 0; step < steps; ++step) network.optimizer.step();
  return network;
}

/// The parameters of tests/data/checkpoint_v2.safetensors: what version 1 could not hold. Never
/// change it.
inline Network version_2_network() {
  using namespace spanstep;
  Network network;
  Optimizer& optimizer = network.optimizer;
  network.add(optimizer.add_group(ScheduleFreeAdamW{}), "double", {7}, DType::f64);
  network.add(optimizer.add_group(Adafactor{.average_decay = 0.5}), "averaged", {3, 5},
              DType::bf16);
  network.add(optimizer.add_group(Lion{}), "frozen", {4});
  optimizer.set_grad(ParamId(2), {});
  const Tensor& weights = network.tensors.emplace_back(Shape{72}, Values(72, 0.5F));
  const Tensor& gradient = network.tensors.emplace_back(Shape{72}, gaussian(72, 5));
  const Array kernel(static_cast<float*>(weights.view.data), {2, 3, 3, 4});
  optimizer.set_grad(optimizer.add_array(optimizer.add_group(AdamCM{.buffer_capacity = 2}),
                                         "kernel", kernel, {.fan_out = {-1}}),
                     gradient.view);
  return network;
}

}  // namespace test
