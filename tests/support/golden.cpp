#include "support/golden.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "common/files.h"

namespace test {

std::vector<GoldenCase> read_golden(const std::string& name) {
  const std::string bytes = bench::read_file(SPANSTEP_TEST_DATA "/" + name);
  std::uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), 8);
  const auto header = nlohmann::json::parse(bytes.substr(8, header_bytes));
  std::vector<GoldenCase> cases(header.at("__metadata__").size());
  for (const auto& entry : header.at("__metadata__").items()) {
    GoldenCase& golden = cases.at(std::stoul(entry.key()));
    const auto metadata = nlohmann::json::parse(entry.value().get<std::string>());
    for (const auto& member : metadata.items()) {
      if (member.value().is_number()) golden.numbers[member.key()] = member.value();
    }
    golden.options = metadata.at("options").dump();
  }
  for (const auto& entry : header.items()) {
    const std::string& key = entry.key();
    if (key == "__metadata__") continue;
    Stored& stored = cases.at(std::stoul(key)).tensors[key.substr(key.find('.') + 1)];
    stored.shape = entry.value().at("shape").get<Shape>();
    stored.values.resize(count_of(stored.shape));
    const char* data =
        &bytes.at(8 + header_bytes + entry.value().at("data_offsets")[0].get<std::size_t>());
    if (entry.value().at("dtype") == "U8") {
      for (float& value : stored.values) value = static_cast<unsigned char>(*data++);
    } else {
      std::memcpy(stored.values.data(), data, 4 * stored.values.size());
    }
  }
  return cases;
}

std::string with_option(const std::string& options, const std::string& name,
                        const std::string& value) {
  auto object = nlohmann::json::parse(options);
  object[name] = value;
  return object.dump();
}

}  // namespace test
