#include "optim/checkpoint/format.h"
#include "optim/registry.h"
#include "optim/rule_json.h"
#include "runtime/crc32.h"

namespace spanstep {
namespace {

using namespace checkpoint;

class Saver {
 public:
  explicit Saver(const Registry& registry) : shuttle_(registry.isa) {
    registry.check_whole();
    Json::Array groups;
    for (const Group& group : registry.groups)
      groups.push_back(rule_json(group.rule, group.precision));
    Json::Object params;
    for (std::size_t index = 0; index < registry.params.size(); ++index) {
      const Parameter& param = registry.params[index];
      params[param.name] = {static_cast<std::int64_t>(param.group)};
      for (const auto& [label, view] : param.state.tensors()) {
        add(param, label, kStoredTypes[static_cast<int>(view.dtype)], view, 0);
      }
      add(param, kStep, "I64", {}, registry.jobs[index].step);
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

  void write(Sink& sink) {
    Checksum checksum(header_);
    for (const auto& [name, content] : contents_) {
      const std::int64_t start = header_.data_start + header_.tensors.at(name).begin;
      std::uint32_t crc = 0;
      const auto put = [&](std::int64_t offset, std::span<const std::byte> part) {
        crc = crc32(part, crc);
        sink.write(start + offset, part);
      };
      if (content.view.rank == 0) {
        put(0, std::as_bytes(std::span(&content.step, 1)));
      } else {
        shuttle_.move(content.view, content.view.dtype, Shuttle::from_view, put);
      }
      checksum.add(name, crc);
    }
    header_.metadata[kChecksumKey] = checksum.digits();
    const std::string front = encode(header_);
    sink.write(0, std::as_bytes(std::span(front)));
    sink.commit();
  }

 private:
  /// A tensor, or else a step count.
  struct Content {
    View view;
    std::int64_t step;
  };

  void add(const Parameter& param, std::string_view label, std::string_view dtype, const View& view,
           std::int64_t step) {
    const std::string name = param.name + '.' + std::string(label);
    header_.tensors[name] = {std::string(dtype),
                             {view.shape.begin(), view.shape.begin() + view.rank}};
    contents_[name] = {view, step};
  }

  Shuttle shuttle_;
  safetensors::Header header_;
  std::map<std::string, Content> contents_;
  std::int64_t data_bytes_ = 0;
};

}  // namespace

std::size_t Optimizer::checkpoint_bytes() const { return Saver(*registry_).bytes(); }

void Optimizer::save(const std::filesystem::path& path) const {
  Saver saver(*registry_);
  Sink sink(path);
  saver.write(sink);
}

void Optimizer::save(std::span<std::byte> memory) const {
  Saver saver(*registry_);
  Sink sink(memory, saver.bytes());
  saver.write(sink);
}

}  // namespace spanstep
