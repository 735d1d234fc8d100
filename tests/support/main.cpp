#define CATCH_CONFIG_RUNNER
#include "support/catch.h"

void test::check_error(const std::function<void()>& action,
                       std::initializer_list<std::string> parts, spanstep::ErrorCode code) {
  try {
    action();
    FAIL_CHECK("no error, but one with \"" << *parts.begin() << "\" was due");
  } catch (const spanstep::Error& error) {
    const std::string message = error.what();
    CAPTURE(message);
    CHECK(error.code() == code);
    for (const std::string& part : parts) {
      CAPTURE(part);
      CHECK(message.find(part) != std::string::npos);
    }
  }
}

// LLVM's OpenMP runtime loses a block for each thread that a team drops.
// NOLINTNEXTLINE(clang-diagnostic-reserved-identifier)
extern "C" SPANSTEP_API const char* __lsan_default_suppressions() { return "leak:libomp.so"; }

int main(int argc, char** argv) { return Catch::Session().run(argc, argv); }
