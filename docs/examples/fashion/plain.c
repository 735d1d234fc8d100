/* An MLP in plain C, with all weights in one arena and all gradients in another. */
#include <spanstep/c_api.h>
#include <string.h>

#include "fashion_mnist.h"

enum { kArena = (kPixels + 1) * kHidden + (kHidden + 1) * (kHidden + kClasses) };
static float weights[kArena];
static float gradients[kArena];
static int starts[kLayers]; /* A layer is its [out, in] matrix, then its bias. */
static float values[kLayers + 1][kPixels];

static void check(spanstep_status status) {
  if (status == SPANSTEP_OK) return;
  fprintf(stderr, "%s\n", spanstep_last_error());
  exit(1);
}

static const float* forward(const float* image) {
  memcpy(values[0], image, sizeof values[0]);
  for (int l = 0; l < kLayers; ++l) {
    const int in = kWidths[l];
    const float* w = weights + starts[l];
    for (int i = 0; i < kWidths[l + 1]; ++i) {
      float sum = w[kWidths[l + 1] * in + i];
      for (int j = 0; j < in; ++j) sum += w[i * in + j] * values[l][j];
      values[l + 1][i] = l + 1 < kLayers && sum < 0 ? 0 : sum;
    }
  }
  return values[kLayers];
}

/* Adds the gradient of the last image's cross-entropy. */
static void backward(int label) {
  float slopes[kLayers + 1][kPixels] = {{0}};
  const float* scores = values[kLayers];
  float total = 0;
  for (int i = 0; i < kClasses; ++i)
    total += slopes[kLayers][i] = expf(scores[i] - scores[best_class(scores)]);
  for (int i = 0; i < kClasses; ++i)
    slopes[kLayers][i] = slopes[kLayers][i] / total - (float)(i == label);
  for (int l = kLayers - 1; l >= 0; --l) {
    const int in = kWidths[l];
    for (int i = 0; i < kWidths[l + 1]; ++i) {
      if (l + 1 < kLayers && values[l + 1][i] == 0) continue;
      const float slope = slopes[l + 1][i];
      gradients[starts[l] + kWidths[l + 1] * in + i] += slope;
      for (int j = 0; j < in; ++j) gradients[starts[l] + i * in + j] += slope * values[l][j];
      for (int j = 0; j < in && l > 0; ++j) slopes[l][j] += slope * weights[starts[l] + i * in + j];
    }
  }
}

static void add(spanstep_optimizer* optimizer, int64_t group, const char* kind, int layer,
                spanstep_view view) {
  char name[32];
  int64_t param = 0;
  snprintf(name, sizeof name, "layer%d.%s", layer, kind);
  check(spanstep_optimizer_add_param(optimizer, group, name, &view, &param));
  view.data = gradients + ((float*)view.data - weights);
  check(spanstep_optimizer_set_grad(optimizer, param, &view));
}

int main(int argc, char** argv) {
  const int steps = step_count(argc, argv);
  const Images train = read_images("train", kTrainImages);
  const Images test = read_images("t10k", kTestImages);

  spanstep_optimizer* optimizer = NULL;
  int64_t muon = 0;
  int64_t adamw = 0;
  check(spanstep_optimizer_create("{\"max_grad_norm\": 1}", &optimizer));
  check(spanstep_optimizer_add_groups(optimizer, "{\"rule\": \"muon\"}", "{\"rule\": \"adamw\"}",
                                      &muon, &adamw));
  for (int l = 0, start = 0; l < kLayers; start += (kWidths[l] + 1) * kWidths[l + 1], ++l) {
    float* matrix = weights + (starts[l] = start);
    first_weights(matrix, l);
    add(optimizer, l + 1 < kLayers ? muon : adamw, "weight", l,
        spanstep_matrix(matrix, SPANSTEP_F32, kWidths[l + 1], kWidths[l]));
    add(optimizer, adamw, "bias", l,
        spanstep_flat(matrix + kWidths[l + 1] * kWidths[l], SPANSTEP_F32, kWidths[l + 1]));
  }

  double spent = 0;
  spanstep_step_options options = SPANSTEP_STEP_DEFAULTS;
  options.grad_scale = 1.0 / kBatch;
  for (int step = 0; step < steps; ++step) {
    check(spanstep_optimizer_zero_grad(optimizer));
    for (int i = 0; i < kBatch; ++i) {
      const int image = step % (kTrainImages / kBatch) * kBatch + i;
      forward(train.pixels + image * kPixels);
      backward((int)train.labels[image]);
    }
    options.lr_scale = 1 - (double)step / steps;
    spent -= seconds();
    const spanstep_status status = spanstep_optimizer_step(optimizer, &options, NULL);
    if (status != SPANSTEP_SKIPPED) check(status); /* The guard's refusal is no error. */
    spent += seconds();
  }
  spanstep_optimizer_destroy(optimizer);

  int right = 0;
  for (int i = 0; i < kTestImages; ++i)
    right += best_class(forward(test.pixels + i * kPixels)) == (int)test.labels[i];
  return report_run("spanstep Muon", right, spent, steps) ? 0 : 1;
}
