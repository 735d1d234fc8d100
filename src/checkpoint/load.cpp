#include "checkpoint/load.h"

#include "base/crc32.h"
#include "checkpoint/narrow_state.h"

namespace spanstep::internal::checkpoint {

void Loader::Reading::next(std::span<std::byte> part) {
  loader.source_.read(loader.contents_.header.data_start + tensor.entry->begin + done, part);
  done += std::ssize(part);
  crc = crc32(part, crc);
  if (tensor.entry->begin + done == tensor.entry->end && crc != tensor.crc) {
    fail_as(ErrorCode::io, loader.source_.name(),
            ": it changed while it was being loaded; load again");
  }
}

void Loader::read(const Parameter& param, const StateSpec& spec, const StoredTensor& stored,
                  StateStream::Zeros zeros) const {
  Reading reading = {*this, stored};
  stream_.move(
      param, spec, *state_type(*stored.entry), Direction::to_view,
      [&](std::int64_t, std::span<std::byte> part) { reading.next(part); }, zeros);
}

void Loader::read_true_weights(const Parameter& param, const StateSpec& spec,
                               const StoredTensor& weights, const StoredTensor* master) const {
  Reading of_weights = {*this, weights};
  Reading of_master = {*this, master != nullptr ? *master : weights};
  const DType weight_type = *state_type(*weights.entry);
  const auto convert = [&](std::int64_t, std::span<std::byte> part) {
    const std::span values(reinterpret_cast<double*>(part.data()), part.size() / sizeof(double));
    const auto next = [&](Reading& reading) {
      const DType dtype = *state_type(*reading.tensor.entry);
      reading.next(room_.span().first(values.size() * size_of(dtype)));
      return [=, this](std::size_t i) {
        return read_double(&room_.span()[i * size_of(dtype)], dtype);
      };
    };
    const auto stored = next(of_weights);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = stored(i);
    if (master == nullptr) return;
    const auto finer = next(of_master);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = true_weight(values[i], weight_type, static_cast<float>(finer(i)));
  };
  stream_.move(param, spec, DType::f64, Direction::to_view, convert);
}

std::optional<State> Loader::state_to_convert(const LoadPlan::Match& match,
                                              const Rule& rule) const {
  const Group& group = catalog_.groups[plan_.group_of(*match.param)];
  const Precision precision = stored_precision(group, *match.stored);
  if (match.is_blank || precision == group.precision) return {};
  return State(rule, match.param->weights(), precision);
}

void Loader::make_room(const LoadPlan::Match& match, const Rule& rule) {
  if (const std::optional<State> state = state_to_convert(match, rule))
    moments_.reserve(state->bytes(), {"state", match.param->name}, Buffer::Fill::none);
}

void Loader::convert(const LoadPlan::Match& match, State from) {
  const Parameter& param = *match.param;
  const Group& group = catalog_.group_of(param);
  from.place(moments_.span());
  stream_.stand_in = &from;
  StateLayout(group.rule, param.weights(), stored_precision(group, *match.stored))
      .for_each(from, [&](std::size_t, const StateSpec& spec, const View& view) {
        if (find_tensor(param.state.tensors(), spec.name) != nullptr) return;
        const StoredTensor* tensor = match.stored->find(spec);
        if (tensor != nullptr) return read(param, spec, *tensor, StateStream::Zeros::written);
        std::fill_n(static_cast<std::byte*>(view.data), view.size() * size_of(view.dtype),
                    std::byte{0});
      });
  stream_.stand_in = nullptr;
  for (const StatePart& part : param.state.parts()) {
    if (part.is_here) convert_moments(group.rule, from, part, catalog_.isa);
  }
}

void Loader::fill(const LoadPlan::Match& match) {
  Parameter& param = *match.param;
  const StoredParam& stored = *match.stored;
  const StoredTensor* master = stored.find(StateLayout::kMasterName);
  const StoredTensor* noted = match.has_state ? stored.find(kAverageInWeights) : nullptr;
  const StoredTensor* weights = plan_.report.weights && stored.weights ? &*stored.weights : nullptr;
  const bool converts = weights != nullptr && state_type(*weights->entry) != param.weights().dtype;
  // Weights that hold an average are not the rounding of their master.
  const bool has_own_master = master != nullptr && stored.find(kAverageInWeights) != nullptr;
  const bool derives_master = converts && !has_own_master;

  ParamState::Loaded loaded = {
      .steps = match.step,
      .is_blank = match.is_blank,
      .has_master = master != nullptr || converts,
      .has_average = !match.is_blank && stored.find(StateLayout::kAverageName) != nullptr};
  if (noted != nullptr) {
    Reading{*this, *noted}.next(
        std::as_writable_bytes(std::span(loaded.average_in_weights.emplace())));
  }
  // Memory that has never been written needs no zeros, and a table that sparse rows have touched
  // here and there should stay that way.
  const bool was_blank = param.state.is_blank();
  const bool had_master = param.state.holds(StateLayout::kMasterName);
  const bool is_scattered = was_blank && (match.is_blank || stored.is_mostly_zeros());
  param.state.restore(loaded);
  if (!match.is_blank)
    param.state.expect(is_scattered ? ZeroPages::Use::scattered : ZeroPages::Use::dense);

  if (converts) {
    read_true_weights(param, kWeights, *weights, derives_master ? master : nullptr);
  } else if (weights != nullptr) {
    read(param, kWeights, *weights, StateStream::Zeros::written);
  }
  for_each_tensor(catalog_, param, [&](std::size_t k, const StateSpec& spec, const View& view) {
    const bool is_master = k == StateLayout::kMaster;
    const bool is_zero = is_master ? !had_master : was_blank;
    if (is_master && derives_master) return read_true_weights(param, spec, *weights, master);
    if (const StoredTensor* tensor = is_master || !match.is_blank ? stored.find(spec) : nullptr) {
      return read(
          param, spec, *tensor,
          is_zero && is_scattered ? StateStream::Zeros::skipped : StateStream::Zeros::written);
    }
    if (is_zero) return;
    stream_.move_folded(
        param, spec, view.dtype, Direction::to_view,
        [](std::int64_t, std::span<std::byte> part) { std::ranges::fill(part, std::byte{0}); });
  });
  if (const auto from = state_to_convert(match, catalog_.group_of(param).rule))
    convert(match, *from);
}

}  // namespace spanstep::internal::checkpoint
