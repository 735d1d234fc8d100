#pragma once

#include "checkpoint/match.h"
#include "checkpoint/state_stream.h"

namespace spanstep::internal::checkpoint {

class Loader {
 public:
  /// Reads and verifies all of the source, and matches it with the optimizer.
  Loader(Catalog& catalog, const Source& source, const LoadOptions& options)
      : catalog_(catalog),
        source_(source),
        stream_(catalog),
        with_weights_(options.weights),
        contents_(source, stream_.buffer(),
                  [&](std::string_view name) { return options.weights && catalog.find(name); }),
        plan_(match(catalog, contents_, options, source.name())) {}

  [[nodiscard]] LoadPlan& plan() { return plan_; }

  /// Reads one parameter's state into place, and its weights if they are wanted. It allocates
  /// nothing, and only a read that worked a moment ago can fail.
  void fill(const LoadPlan::Match& match) const;

 private:
  void read(std::size_t param, const StateSpec& spec, const StoredTensor& stored) const;

  Catalog& catalog_;
  const Source& source_;
  StateStream stream_;
  bool with_weights_;
  Contents contents_;
  LoadPlan plan_;
};

}  // namespace spanstep::internal::checkpoint
