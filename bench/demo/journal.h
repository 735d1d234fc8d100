// Finished runs on disk, so that a study can be stopped and resumed.
#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "demo/training.h"

namespace demo {

class Journal {
 public:
  /// Each text and each set of sizes has its own file in `folder`.
  Journal(const std::filesystem::path& folder, const Corpus& corpus, const Settings& settings);

  /// The recorded run of this name, or else the one that `train` gives, which is then recorded.
  const Run& run(const std::string& name, const std::function<Run()>& train);

 private:
  std::filesystem::path path_;
  std::string text_;
  std::map<std::string, Run> runs_;
};

}  // namespace demo
