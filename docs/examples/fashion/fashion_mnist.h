/* What the three hosts share: Fashion-MNIST (Xiao, Rasul and Vollgraf), the sizes of one MLP, and
 * its first weights. C99 that is also C++. */
#ifndef FASHION_MNIST_H
#define FASHION_MNIST_H

/* NOLINTBEGIN(modernize-*) */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <zlib.h>

enum {
  kPixels = 784,
  kHidden = 128,
  kClasses = 10,
  kLayers = 3,
  kBatch = 100,
  kTrainImages = 60000,
  kTestImages = 10000
};

/* Layer l maps kWidths[l] values to kWidths[l + 1], with a ReLU between layers. */
static const int kWidths[kLayers + 1] = {kPixels, kHidden, kHidden, kClasses};

typedef struct {
  float* pixels; /* [images, kPixels], from -0.3 to 0.7 */
  float* labels;
} Images;

static inline float* read_idx(const char* part, const char* kind, int header, int count,
                              float scale, float shift) {
  const char* folder = getenv("FASHION_MNIST");
  char path[4096];
  snprintf(path, sizeof path, "%s/%s-%s-ubyte.gz",
           folder ? folder : "/usr/share/datasets/fashion-mnist", part, kind);
  gzFile file = gzopen(path, "rb");
  unsigned char* bytes = (unsigned char*)malloc(header + count);
  float* values = (float*)malloc(count * sizeof(float));
  if (!file || !bytes || !values || gzread(file, bytes, header + count) != header + count) {
    fprintf(stderr, "cannot read %s: install dataset-fashion-mnist, or set FASHION_MNIST\n", path);
    exit(2);
  }
  for (int i = 0; i < count; ++i) values[i] = (float)bytes[header + i] * scale + shift;
  free(bytes);
  gzclose(file);
  return values;
}

/* `part` is "train" or "t10k". */
static inline Images read_images(const char* part, int count) {
  const Images images = {read_idx(part, "images-idx3", 16, count * kPixels, 1.0F / 255, -0.3F),
                         read_idx(part, "labels-idx1", 8, count, 1, 0)};
  return images;
}

/* The first argument, or five epochs. */
static inline int step_count(int argc, char** argv) {
  const int steps = argc > 1 ? atoi(argv[1]) : 5 * kTrainImages / kBatch;
  if (steps >= 50) return steps;
  fprintf(stderr, "usage: %s [STEPS, at least 50]\n", argv[0]);
  exit(2);
}

/* The same on every call with the same seed. */
static inline void fill_uniform(float* weights, int count, int fan_in, int seed) {
  uint32_t state = 1 + seed;
  for (int i = 0; i < count; ++i) {
    state = state * 1664525U + 1013904223U;
    weights[i] = ((float)(state >> 8) / (1 << 23) - 1) * sqrtf(3.0F / (float)fan_in);
  }
}

static inline void first_weights(float* weights, int layer) {
  fill_uniform(weights, kWidths[layer] * kWidths[layer + 1], kWidths[layer], layer);
}

static inline int best_class(const float* scores) {
  int best = 0;
  for (int i = 1; i < kClasses; ++i) best = scores[i] > scores[best] ? i : best;
  return best;
}

static inline double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Prints a run's line, and says whether it learned. */
static inline int report_run(const char* name, int right, double optimizer_seconds, int steps) {
  printf("%-16s test accuracy %5.2f%%  optimizer %7.3f ms/step\n", name,
         100.0 * right / (double)kTestImages, 1e3 * optimizer_seconds / steps);
  return right > kTestImages * 7 / 10;
}

/* Says whether two loss curves are the same run. Rounding differences grow as training goes on, so
 * only the first 50 steps have to agree. */
static inline int report_gap(const float* ours, const float* theirs, int steps) {
  double early = 0;
  double ours_total = 0;
  double theirs_total = 0;
  for (int i = 0; i < steps; ++i) {
    if (i < 50) early = fmax(early, fabs(ours[i] / (double)theirs[i] - 1));
    ours_total += ours[i];
    theirs_total += theirs[i];
  }
  const double overall = fabs(ours_total / theirs_total - 1);
  printf("the two Adams' losses differ by at most %.1e over 50 steps, and their means by %.1e\n",
         early, overall);
  return early < 5e-3 && overall < 1e-2;
}

static inline int report_resume(int same) {
  printf("a run resumed from its checkpoint has %s bits\n", same ? "the same" : "OTHER");
  return same;
}
/* NOLINTEND(modernize-*) */

#endif
