// A text as bytes, split for training and validation.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace demo {

/// Windows of context + 1 bytes: each byte but the last predicts the next.
using Batch = std::vector<std::string_view>;

class Corpus {
 public:
  /// An empty path stands for the repository's own docs and sources.
  Corpus(const std::string& path, std::int64_t context);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::size_t fingerprint() const {
    return std::hash<std::string>()(training_ + validation_);
  }
  [[nodiscard]] std::size_t size() const { return training_.size() + validation_.size(); }

  [[nodiscard]] Batch sample(std::int64_t windows, std::mt19937_64& random) const;

  /// At most this many windows, evenly spread and not overlapping.
  [[nodiscard]] Batch validation(std::int64_t windows) const;

  /// The loss of guessing each byte by its frequency in the training text.
  [[nodiscard]] double frequency_loss(const Batch& batch) const;

 private:
  std::string name_;
  std::size_t window_;
  std::string training_;
  std::string validation_;
};

}  // namespace demo
