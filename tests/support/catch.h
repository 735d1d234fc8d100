// Catch2 2 or 3, and what nearly every test needs.
#pragma once

#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <spanstep/spanstep.h>

#include <functional>
#include <initializer_list>
#include <string>

namespace test {

/// Checks that `action` throws an `Error` with this code, whose message holds all the parts.
void check_error(const std::function<void()>& action, std::initializer_list<std::string> parts,
                 spanstep::ErrorCode code = spanstep::ErrorCode::invalid_argument);

}  // namespace test
