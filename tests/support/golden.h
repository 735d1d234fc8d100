// Reads the safetensors files of tests/data without the library's help.
#pragma once

#include <map>
#include <string>

#include "support/tensor.h"

namespace test {

struct Stored {
  Shape shape;
  Values values;  ///< Bytes too are given as floats.
};

struct GoldenCase {
  std::string options;                    ///< JSON
  std::map<std::string, double> numbers;  ///< The rest of the metadata, such as "tolerance".
  std::map<std::string, Stored> tensors;  ///< Without the case's number in front.
};

std::vector<GoldenCase> read_golden(const std::string& name);

/// `options` with one more member.
std::string with_option(const std::string& options, const std::string& name,
                        const std::string& value);

}  // namespace test
