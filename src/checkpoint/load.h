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
        contents_(source, stream_.buffer(),
                  [&](std::string_view name) {
                    // Unless weights are demanded, the name of one parameter's state may be that of
                    // another.
                    return catalog.find(name) != nullptr &&
                           (options.weights == true || !is_state_of_another(catalog, name));
                  }),
        plan_(match(catalog, contents_, options, source.name())) {}

  [[nodiscard]] LoadPlan& plan() { return plan_; }

  /// Reserves memory for the moments of one parameter that come in 8 bits and leave wider, or the
  /// reverse. `rule` is what the parameter will have.
  void make_room(const LoadPlan::Match& match, const Rule& rule);

  /// Reads one parameter's state into place, and its weights if they are wanted. It allocates
  /// nothing, and only a read that worked a moment ago can fail.
  void fill(const LoadPlan::Match& match);

 private:
  /// The second reading of a tensor, part by part. Its end throws if the tensor has changed.
  struct Reading {
    void next(std::span<std::byte> part);

    const Loader& loader;
    const StoredTensor& tensor;
    std::int64_t done = 0;
    std::uint32_t crc = 0;
  };

  static bool is_state_of_another(const Catalog& catalog, std::string_view name) {
    const std::size_t dot = name.rfind('.');
    const Parameter* owner =
        dot == std::string_view::npos ? nullptr : catalog.find(name.substr(0, dot));
    return owner != nullptr &&
           (name.substr(dot + 1) == kStep ||
            find_tensor(owner->state.tensors(), name.substr(dot + 1)) != nullptr);
  }

  void read(const Parameter& param, const StateSpec& spec, const StoredTensor& stored,
            StateStream::Zeros zeros) const;
  /// Into the weights or the master copy, from stored weights of another type and their master.
  void read_true_weights(const Parameter& param, const StateSpec& spec, const StoredTensor& weights,
                         const StoredTensor* master) const;
  /// The state as the file has it, with no memory. Empty unless its moments need converting.
  [[nodiscard]] std::optional<State> state_to_convert(const LoadPlan::Match& match,
                                                      const Rule& rule) const;
  void convert(const LoadPlan::Match& match, State from);

  Catalog& catalog_;
  const Source& source_;
  StateStream stream_;
  Buffer room_{stream_.buffer().size(), {"a checkpoint's buffer"}, Buffer::Fill::none};
  Buffer moments_;
  Contents contents_;
  LoadPlan plan_;
};

}  // namespace spanstep::internal::checkpoint
