/* Fits a linear map on every rank's own samples, with the optimizer sharded over the ranks.
 *
 *     mpicc data_parallel.c $(pkg-config --cflags --libs spanstep-mpi) && mpirun -n 4 ./a.out */
#include <spanstep/mpi_c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kSide = 64, kSamples = 32, kSteps = 200 };

static float weights[kSide][kSide];
static float gradient[kSide][kSide];

static void check(spanstep_status status) {
  if (status == SPANSTEP_OK) return;
  fprintf(stderr, "%s\n", spanstep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

/* The map to learn reverses its input. Adds to the gradient, and returns the squared error. */
static double learn_one_sample(void) {
  float x[kSide];
  double loss = 0;
  for (int j = 0; j < kSide; ++j) x[j] = (float)(rand() % 201 - 100) / 100;
  for (int i = 0; i < kSide; ++i) {
    float error = -x[kSide - 1 - i];
    for (int j = 0; j < kSide; ++j) error += weights[i][j] * x[j];
    for (int j = 0; j < kSide; ++j) gradient[i][j] += error * x[j] / kSamples;
    loss += error * error / kSide;
  }
  return loss;
}

int main(int argc, char** argv) {
  int level = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  srand(1 + rank);

  spanstep_optimizer* optimizer = NULL;
  const spanstep_view w = spanstep_matrix(weights, SPANSTEP_F32, kSide, kSide);
  const spanstep_view g = spanstep_matrix(gradient, SPANSTEP_F32, kSide, kSide);
  check(spanstep_mpi_optimizer_create(MPI_COMM_WORLD, "{\"max_grad_norm\": 1}", &optimizer));
  check(spanstep_optimizer_add_group(optimizer, "{\"rule\": \"rmnp\", \"lr\": 0.03}", NULL));
  check(spanstep_optimizer_add_param(optimizer, 0, "map", &w, NULL));
  check(spanstep_optimizer_set_grad(optimizer, 0, &g));

  double loss = 0;
  for (int step = 0; step < kSteps; ++step) {
    check(spanstep_optimizer_zero_grad(optimizer));
    loss = 0;
    for (int sample = 0; sample < kSamples; ++sample) loss += learn_one_sample() / kSamples;
    spanstep_step_options options = SPANSTEP_STEP_DEFAULTS;
    options.lr_scale = 1 - (double)step / kSteps;
    check(spanstep_optimizer_step(optimizer, &options, NULL)); /* Averages, steps and gathers. */
  }
  if (rank == 0) printf("mean squared error %.6f\n", loss);

  spanstep_optimizer_destroy(optimizer);
  MPI_Finalize();
  return loss < 1e-3 ? 0 : 1;
}
