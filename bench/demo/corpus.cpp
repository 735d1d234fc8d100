#include "demo/corpus.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <stdexcept>

#include "common/files.h"

namespace demo {
namespace {

namespace fs = std::filesystem;

std::string repository_text() {
  const fs::path root = SPANSTEP_SOURCE_DIR;
  const std::set<fs::path> endings = {".md", ".h", ".cpp", ".c"};
  std::set<fs::path> files = {root / "README.md"};
  for (const char* folder : {"docs", "include", "src", "bench", "tests"}) {
    for (const auto& entry : fs::recursive_directory_iterator(root / folder)) {
      if (endings.contains(entry.path().extension())) files.insert(entry.path());
    }
  }
  std::string text;
  for (const fs::path& file : files) text += bench::read_file(file);
  return text;
}

}  // namespace

Corpus::Corpus(const std::string& path, std::int64_t context)
    : name_(path.empty() ? "spanstep's docs and sources" : fs::path(path).filename().string()),
      window_(context + 1) {
  const std::string text = path.empty() ? repository_text() : bench::read_file(path);
  if (text.size() < 10 * window_) {
    throw std::runtime_error(path + " has " + std::to_string(text.size()) +
                             " bytes, but a context of " + std::to_string(context) + " needs " +
                             std::to_string(10 * window_));
  }
  // Every tenth block is held out, so that both parts cover a text whose style changes.
  const std::size_t block = std::clamp(text.size() / 10, window_, 32 * window_);
  for (std::size_t start = 0; start < text.size(); start += block) {
    (start / block % 10 == 9 ? validation_ : training_).append(text, start, block);
  }
}

Batch Corpus::sample(std::int64_t windows, std::mt19937_64& random) const {
  Batch batch(windows);
  for (std::string_view& window : batch) {
    window =
        std::string_view(training_).substr(random() % (training_.size() - window_ + 1), window_);
  }
  return batch;
}

Batch Corpus::validation(std::int64_t windows) const {
  Batch batch(std::min<std::size_t>(windows, validation_.size() / window_));
  for (std::size_t i = 0; i < batch.size(); ++i) {
    batch[i] =
        std::string_view(validation_).substr(i * (validation_.size() / batch.size()), window_);
  }
  return batch;
}

double Corpus::frequency_loss(const Batch& batch) const {
  std::array<double, 256> counts = {};
  counts.fill(1);  // No byte is impossible.
  for (const unsigned char byte : training_) ++counts[byte];
  const auto total = static_cast<double>(training_.size() + counts.size());
  double loss = 0;
  for (const std::string_view window : batch) {
    for (const unsigned char byte : window.substr(1)) loss -= std::log(counts[byte] / total);
  }
  return loss / static_cast<double>(batch.size() * (window_ - 1));
}

}  // namespace demo
