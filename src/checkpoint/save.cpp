#include "base/crc32.h"
#include "checkpoint/format.h"
#include "checkpoint/shuttle.h"
#include "engine/rule_json.h"

namespace spanstep::internal {
namespace {

using namespace checkpoint;

class Saver {
 public:
  explicit Saver(const Registry& registry) : shuttle_(registry) {
    registry.check_whole();
    Json::Array groups;
    for (const Group& group : registry.groups)
      groups.push_back(rule_json(group.rule, group.precision));
    Json::Object params;
    for (std::size_t index = 0; index < registry.params.size(); ++index) {
      const Parameter& param = registry.params[index];
      params[param.name] = {static_cast<std::int64_t>(param.group)};
      for (const auto& [label, view] : param.state.tensors()) {
        add(param, kStoredTypes[static_cast<int>(view.dtype)], view, {index, label, view.dtype});
      }
      add(param, "I64", {}, {.label = kStep, .step = registry.jobs[index].step});
    }
    OptimizerOptions options = registry.options;
    header_.metadata = {{kVersionKey, text(kVersion)},
                        {kGroupsKey, Json{groups}.dump()},
                        {kParamsKey, Json{params}.dump()},
                        {kOptionsKey, to_json(stored_fields(options)).dump()}};
    // Any checksum holds the place of the real one, as all have one length.
    header_.metadata[kChecksumKey] = Checksum(header_).digits();
    data_bytes_ = arrange(header_);
    header_.data_start = std::ssize(encode(header_));
  }

  [[nodiscard]] std::int64_t bytes() const { return header_.data_start + data_bytes_; }

  /// A rank without a sink only lends its state.
  void write(Sink* sink) {
    Checksum checksum(header_);
    for (const auto& [name, content] : contents_) {
      const std::int64_t start = header_.data_start + header_.tensors.at(name).begin;
      std::uint32_t crc = 0;
      const auto put = [&](std::int64_t offset, std::span<const std::byte> part) {
        if (sink == nullptr) return;
        crc = crc32(part, crc);
        sink->write(start + offset, part);
      };
      if (content.label == kStep) {
        put(0, std::as_bytes(std::span(&content.step, 1)));
      } else {
        shuttle_.move(content.param, content.label, content.dtype, Direction::from_view, put);
      }
      checksum.add(name, crc);
    }
    if (sink == nullptr) return;
    header_.metadata[kChecksumKey] = checksum.digits();
    const std::string front = encode(header_);
    sink->write(0, std::as_bytes(std::span(front)));
    sink->commit();
  }

 private:
  /// A tensor, or else a step count.
  struct Content {
    std::size_t param = 0;
    std::string_view label;
    DType dtype = DType::f32;
    std::int64_t step = 0;
  };

  void add(const Parameter& param, std::string_view dtype, const View& view,
           const Content& content) {
    const std::string name = param.name + '.' + std::string(content.label);
    header_.tensors[name] = {std::string(dtype),
                             {view.shape.begin(), view.shape.begin() + view.rank}};
    contents_[name] = content;
  }

  Shuttle shuttle_;
  safetensors::Header header_;
  std::map<std::string, Content> contents_;
  std::int64_t data_bytes_ = 0;
};

/// `open(bytes)` makes the sink. Of a sharded optimizer's ranks the first has one, and any other
/// that wants a copy.
template <class Open>
void save_to(Registry& registry, bool wants_copy, Open open) {
  std::optional<Saver> saver;
  const auto prepare = [&] { saver.emplace(registry); };
  const auto write = [&] {
    Sink sink = open(saver->bytes());
    saver->write(&sink);
  };
  if (!registry.sharding) {
    prepare();
    return write();
  }
  registry.sharding->agree({"save"}, prepare);
  registry.sharding->place_new_params();
  Collective& collective = registry.sharding->collective();
  collective.run([&] { collective.rank() == 0 || wants_copy ? write() : saver->write(nullptr); });
}

}  // namespace
}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

std::size_t Optimizer::checkpoint_bytes() const { return Saver(*registry_).bytes(); }

void Optimizer::save(const std::filesystem::path& path) const {
  save_to(*registry_, false, [&](std::int64_t) { return Sink(path); });
}

void Optimizer::save(std::span<std::byte> memory) const {
  save_to(*registry_, !memory.empty(), [&](std::int64_t bytes) { return Sink(memory, bytes); });
}

}  // namespace spanstep
