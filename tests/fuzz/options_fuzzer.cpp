// Any text, given to every call that takes options, is accepted or refused with a proper status.
#include <spanstep/c_api.h>

#include <array>
#include <cstdlib>
#include <string>

namespace {

bool accepted(spanstep_status status) {
  if (status != SPANSTEP_OK && status != SPANSTEP_INVALID_ARGUMENT &&
      status != SPANSTEP_UNSUPPORTED)
    std::abort();
  return status == SPANSTEP_OK;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string text(data, data + size);
  spanstep_optimizer* optimizer = nullptr;
  spanstep_optimizer_create(nullptr, &optimizer);
  accepted(spanstep_optimizer_set_options(optimizer, text.c_str()));
  if (accepted(spanstep_optimizer_add_group(optimizer, text.c_str(), nullptr)) ||
      accepted(spanstep_optimizer_add_recipe(optimizer, text.c_str(), nullptr, nullptr))) {
    // What was accepted reads back, and can step.
    const char* echo = nullptr;
    spanstep_optimizer_get_rule(optimizer, 0, &echo);
    if (!accepted(spanstep_optimizer_add_group(optimizer, echo, nullptr))) std::abort();
    std::array<float, 12> values = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    const spanstep_view weights = spanstep_matrix(values.data(), SPANSTEP_F32, 2, 3);
    const spanstep_view gradient = spanstep_matrix(values.data() + 6, SPANSTEP_F32, 2, 3);
    if (accepted(spanstep_optimizer_add_param(optimizer, 0, "w", &weights, nullptr))) {
      spanstep_optimizer_set_grad(optimizer, 0, &gradient);
      accepted(spanstep_optimizer_step(optimizer, nullptr, nullptr));
    }
  }
  spanstep_optimizer_destroy(optimizer);

  spanstep_lut* lut = nullptr;
  accepted(spanstep_lut_create(text.c_str(), &lut));
  spanstep_lut_destroy(lut);
  double scale = 0;
  if (accepted(spanstep_schedule(text.c_str(), 3, &scale)) && !(scale >= 0 && scale <= 1))
    std::abort();
  return 0;
}
