#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace spanstep::internal::python {

/// JSON: {"rule": [...], "recipe": [...]}. Each entry has the "class", its "name" in options, and
/// its "options", each of which is [name, Python type, default].
std::string option_tables();

/// What a group's rule makes of a dense array, as JSON: the "shape" and "strides" of the view that
/// it sees, and its "state", each entry of which is [name, dtype, elements]. Throws
/// `std::invalid_argument` if the rule cannot take the array.
std::string leaf_layout(const std::string& group, const std::string& name,
                        const std::vector<std::int64_t>& shape, int dtype,
                        const std::vector<int>& fan_out, const std::vector<int>& stack);

}  // namespace spanstep::internal::python
