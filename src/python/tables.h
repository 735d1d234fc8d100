#pragma once

#include <string>

namespace spanstep::internal::python {

/// JSON: {"rule": [...], "recipe": [...]}. Each entry has the "class", its "name" in options, and
/// its "options", each of which is [name, Python type, default].
std::string option_tables();

}  // namespace spanstep::internal::python
