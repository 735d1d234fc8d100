/* A host that knows only the C interface. It is also compiled as C++ without exceptions. */
#include <spanstep/c_api.h>
#include <stdio.h>
#include <string.h>

enum { kSide = 200 };
static float weights[kSide * kSide];
static float gradient[kSide * kSide];

static int fail(const char* what) {
  fprintf(stderr, "%s (last error: %s)\n", what, spanstep_last_error());
  return 1;
}

int main(void) {
  const spanstep_view w = spanstep_matrix(weights, SPANSTEP_F32, kSide, kSide);
  const spanstep_view g = spanstep_matrix(gradient, SPANSTEP_F32, kSide, kSide);
  const uint32_t nan = 0x7FC00000;
  spanstep_optimizer* optimizer = NULL;
  if (strcmp(spanstep_version(), SPANSTEP_VERSION) != 0) return fail("the versions differ");
  if (spanstep_optimizer_create("{\"threads\": 2}", &optimizer) ||
      spanstep_optimizer_add_group(optimizer, "{\"rule\": \"muon\", \"ns_steps\": 5, \"lr\": 1}",
                                   NULL) ||
      spanstep_optimizer_add_param(optimizer, 0, "w", &w, NULL) ||
      spanstep_optimizer_set_grad(optimizer, 0, &g)) {
    return fail("the set-up failed");
  }
  if (spanstep_optimizer_add_param(optimizer, 0, "w", &w, NULL) != SPANSTEP_INVALID_ARGUMENT) {
    return fail("a duplicate was accepted");
  }
  memcpy(gradient, &nan, sizeof nan);
  if (spanstep_optimizer_step(optimizer, NULL, NULL) != SPANSTEP_SKIPPED)
    return fail("NaN passed the guard");
  gradient[0] = 3;
  gradient[kSide + 1] = 4;
  if (spanstep_optimizer_step(optimizer, NULL, NULL)) return fail("the step failed");
  spanstep_optimizer_destroy(optimizer);
  /* Five Newton-Schulz steps take diag(0.6, 0.8) to diag(0.72288, 1.11920). */
  const float first = weights[0] + 0.72288F;
  const float second = weights[kSide + 1] + 1.11920F;
  return first * first + second * second < 1e-8F ? 0 : fail("the weights are wrong");
}
