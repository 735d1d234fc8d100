#include "demo/journal.h"

#include <iomanip>
#include <sstream>

#include "common/files.h"

namespace demo {

// A line is a quoted name, then numbers. They are read by `stod`, which knows "nan".
Journal::Journal(const std::filesystem::path& folder, const Corpus& corpus, const Settings& s) {
  std::ostringstream name;
  name << "runs-" << spanstep::version();
  for (const std::int64_t number : {s.steps, s.batch, s.shape.context, s.shape.layers,
                                    s.shape.width, s.shape.heads, s.threads}) {
    name << '-' << number;
  }
  name << '-' << static_cast<int>(s.precision().state_dtype) << '-' << std::hex
       << corpus.fingerprint() << ".txt";
  path_ = folder / name.str();
  bench::check_can_write(path_);
  if (exists(path_)) text_ = bench::read_file(path_);

  std::istringstream lines(text_);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string label;
    words >> std::quoted(label);
    const auto number = [&] {
      std::string word;
      words >> word;
      try {
        return std::stod(word);
      } catch (const std::logic_error&) {
        throw std::runtime_error(path_.string() + " has a damaged line for \"" + label +
                                 "\"; delete that line");
      }
    };
    Run& run = runs_[label];
    run.optimizer_seconds = number();
    do {
      run.curve.push_back({static_cast<std::int64_t>(number()), number(), number()});
    } while (run.curve.back().step < s.steps);
  }
}

const Run& Journal::run(const std::string& name, const std::function<Run()>& train) {
  if (!runs_.contains(name)) {
    const Run& run = runs_[name] = train();
    std::ostringstream line;
    line << std::setprecision(17) << std::quoted(name) << ' ' << run.optimizer_seconds;
    for (const Sample& sample : run.curve)
      line << ' ' << sample.step << ' ' << sample.seconds << ' ' << sample.loss;
    bench::write_file(path_, text_ += line.str() + '\n');
  }
  return runs_.at(name);
}

}  // namespace demo
