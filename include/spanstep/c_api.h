/* The C99 interface, for other languages and for hosts built without exceptions.
 *
 * Options are JSON objects with the field names of the C++ structs. An option that is left out
 * takes its default, an unknown one is an error, and NULL means no options. A call that returns an
 * error has changed nothing, unless a file changed while it loaded or a transport failed. The C++
 * headers state each call's contract in full. */
#ifndef SPANSTEP_C_API_H
#define SPANSTEP_C_API_H

/* NOLINTBEGIN(modernize-*) */
#include <stdint.h>

#include "spanstep/version.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  SPANSTEP_OK = 0,
  SPANSTEP_SKIPPED = 1, /* The guard refused a gradient. */
  SPANSTEP_INVALID_ARGUMENT = 2,
  SPANSTEP_OUT_OF_MEMORY = 3,
  SPANSTEP_UNSUPPORTED = 4,
  SPANSTEP_INTERNAL_ERROR = 5,
  SPANSTEP_IO_ERROR = 6,
  SPANSTEP_CORRUPT = 7,
  SPANSTEP_MISMATCH = 8
} spanstep_status;

/* I8 is only for an optimizer's state. */
enum { SPANSTEP_F32 = 0, SPANSTEP_BF16 = 1, SPANSTEP_F16 = 2, SPANSTEP_F64 = 3, SPANSTEP_I8 = 4 };

/* Rank 1 to 3. The first `rank` entries count, outermost first; strides are in elements. */
typedef struct {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[3];
  int64_t strides[3];
} spanstep_view;

/* Rank 0 to 8, in the host's own order of axes. NULL strides mean dense and row-major. Calls copy
 * the shape and the strides. */
typedef struct {
  void* data;
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides;
} spanstep_array;

/* Why this thread's last call that did not return SPANSTEP_OK did not. Never NULL; valid until
 * the thread's next call. */
SPANSTEP_API const char* spanstep_last_error(void);

SPANSTEP_API const char* spanstep_version(void);

/* Dense row-major views. */
SPANSTEP_API spanstep_view spanstep_flat(void* data, int32_t dtype, int64_t size);
SPANSTEP_API spanstep_view spanstep_matrix(void* data, int32_t dtype, int64_t rows,
                                           int64_t columns);
SPANSTEP_API spanstep_view spanstep_stack(void* data, int32_t dtype, int64_t count, int64_t rows,
                                          int64_t columns);
/* Rows and columns exchanged. */
SPANSTEP_API spanstep_view spanstep_transposed(spanstep_view view);

/* A host's thread pool. `run` calls task(context, i, worker) for each i in [0, task_count) and
 * returns when all have ended. Tasks that run at once get different workers in [0, workers). */
typedef void (*spanstep_task)(void* context, int64_t index, int worker);
typedef struct {
  void (*run)(void* host, int64_t task_count, spanstep_task task, void* context);
  void* host;
  int32_t workers;
} spanstep_executor;

/* A rule's tensors for one parameter. All zeros is the state before the first step. */
enum { SPANSTEP_MAX_STATE_TENSORS = 8 };
typedef struct {
  int32_t count;
  const char* names[SPANSTEP_MAX_STATE_TENSORS];
  spanstep_view tensors[SPANSTEP_MAX_STATE_TENSORS];
} spanstep_state;

/* The part of a parameter that one rank steps, in [matrices, rows, columns]. */
typedef struct {
  int64_t param;
  int32_t rank;
  int64_t whole[3];
  int64_t first[3];
  int64_t size[3];
} spanstep_shard;

/* Some elements of one parameter, for a rule of your own. Every array has `count` floats. */
typedef struct {
  int64_t count;
  int64_t step;          /* The parameter's own count, from 1. */
  double lr;             /* With the step's lr_scale. */
  const float* gradient; /* Scaled and clipped. */
  const float* weights;
  float* const* state; /* In the order of their names. Update them in place. */
  float* direction;    /* Write u: the step is w <- (1 - lr * weight_decay) * w - lr * u. */
} spanstep_block;

/* An elementwise rule with up to six state tensors. `function` runs on several threads at once. The
 * struct and its strings are copied; `host` must stay valid. */
typedef struct {
  const char* name;
  const char* const* state_names;
  int32_t state_count;
  void (*function)(void* host, const spanstep_block* block);
  void* host;
} spanstep_custom_rule;

/* ---- The optimizer ---- */

typedef struct spanstep_optimizer spanstep_optimizer;

/* Start from SPANSTEP_STEP_DEFAULTS. A grad_scale of 0 is an error. */
typedef struct {
  double lr_scale;
  double grad_scale;
  int32_t collect_stats;
} spanstep_step_options;
#define SPANSTEP_STEP_DEFAULTS \
  { 1.0, 1.0, 0 }

typedef struct {
  int32_t applied;
  double grad_norm;           /* Before clipping; -1 if it was not measured. */
  int64_t bad_param;          /* The first one that the guard refused, or -1. */
  const char* bad_param_name; /* Or NULL. Lives as long as that parameter. */
} spanstep_step_report;

typedef struct {
  double grad_norm;
  double update_rms;
  double update_ratio;
} spanstep_param_stats;

/* Options: check_finite, max_grad_norm, seed, threads, isa, bucket_bytes. */
SPANSTEP_API spanstep_status spanstep_optimizer_create(const char* options,
                                                       spanstep_optimizer** out);
SPANSTEP_API void spanstep_optimizer_destroy(spanstep_optimizer* optimizer);
/* Options that are left out keep their values. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_options(spanstep_optimizer* optimizer,
                                                            const char* options);
/* The struct is copied. NULL returns to the library's threads. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_executor(spanstep_optimizer* optimizer,
                                                             const spanstep_executor* executor);

/* {"rule": "muon", "lr": 0.02}, and optionally state_dtype and half_weights. Here and below, the
 * pointer that takes an id may be NULL: ids count from 0. */
SPANSTEP_API spanstep_status spanstep_optimizer_add_group(spanstep_optimizer* optimizer,
                                                          const char* rule, int64_t* group);
/* Options: lr, weight_decay, and those that every group has. */
SPANSTEP_API spanstep_status spanstep_optimizer_add_custom_group(spanstep_optimizer* optimizer,
                                                                 const spanstep_custom_rule* rule,
                                                                 const char* options,
                                                                 int64_t* group);
/* A matrix rule and its partner, each as for a group, and with the same precision. The matrix group
 * passes on to the partner what is flat, or has one row or one column. */
SPANSTEP_API spanstep_status spanstep_optimizer_add_groups(spanstep_optimizer* optimizer,
                                                           const char* rule, const char* partner,
                                                           int64_t* matrix_group,
                                                           int64_t* partner_group);
/* The same with the rules of a recipe: {"recipe": "RMNPGrouped", "lr_rmnp": 0.01}. */
SPANSTEP_API spanstep_status spanstep_optimizer_add_recipe(spanstep_optimizer* optimizer,
                                                           const char* recipe,
                                                           int64_t* matrix_group,
                                                           int64_t* partner_group);
/* {"lr": 0.01}: options that are left out keep their values. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_rule(spanstep_optimizer* optimizer,
                                                         int64_t group, const char* rule);
/* The JSON that would add this group again. It is valid until the next call on the optimizer. */
SPANSTEP_API spanstep_status spanstep_optimizer_get_rule(spanstep_optimizer* optimizer,
                                                         int64_t group, const char** rule);

/* JSON with the instruction set in use, the options, the groups, and each parameter's id, name,
 * group, shape, steps and state bytes. It is valid until the next call on the optimizer. */
SPANSTEP_API spanstep_status spanstep_optimizer_describe(spanstep_optimizer* optimizer,
                                                         const char** json);

SPANSTEP_API spanstep_status spanstep_optimizer_add_param(spanstep_optimizer* optimizer,
                                                          int64_t group, const char* name,
                                                          const spanstep_view* weights,
                                                          int64_t* param);
/* With state in the host's memory; spanstep_rule_state describes it. */
SPANSTEP_API spanstep_status spanstep_optimizer_add_param_with_state(
    spanstep_optimizer* optimizer, int64_t group, const char* name, const spanstep_view* weights,
    const spanstep_state* state, int64_t* param);
/* `axes`: {"fan_out": [0], "stack": []}, which are the defaults; all other axes are fan-in. With
 * NULL data, bind some before a step moves it. */
SPANSTEP_API spanstep_status spanstep_optimizer_add_array(spanstep_optimizer* optimizer,
                                                          int64_t group, const char* name,
                                                          const spanstep_array* weights,
                                                          const char* axes, int64_t* param);
/* Frees its state and its name. Its id is never used again. */
SPANSTEP_API spanstep_status spanstep_optimizer_remove(spanstep_optimizer* optimizer,
                                                       int64_t param);
/* Gives it the state and the step count of a new run. */
SPANSTEP_API spanstep_status spanstep_optimizer_reset(spanstep_optimizer* optimizer, int64_t param);
SPANSTEP_API spanstep_status spanstep_optimizer_find_param(const spanstep_optimizer* optimizer,
                                                           const char* name, int64_t* param);
/* Either of `state` and `step_count` may be NULL. */
SPANSTEP_API spanstep_status spanstep_optimizer_get_state(const spanstep_optimizer* optimizer,
                                                          int64_t param, spanstep_state* state,
                                                          int64_t* step_count);

/* For continuing a run whose state is the host's. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_step_count(spanstep_optimizer* optimizer,
                                                               int64_t param, int64_t steps);

/* Kept until it is set again. With NULL the parameter stands still. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_grad(spanstep_optimizer* optimizer,
                                                         int64_t param, const spanstep_view* grad);
SPANSTEP_API spanstep_status spanstep_optimizer_set_weights(spanstep_optimizer* optimizer,
                                                            int64_t param,
                                                            const spanstep_view* weights);
/* Steps write the change to `output` and leave the weights alone. NULL ends that. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_output(spanstep_optimizer* optimizer,
                                                           int64_t param,
                                                           const spanstep_view* output);
/* The same three for arrays. NULL unbinds. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_grad_array(spanstep_optimizer* optimizer,
                                                               int64_t param,
                                                               const spanstep_array* grad);
SPANSTEP_API spanstep_status spanstep_optimizer_set_weights_array(spanstep_optimizer* optimizer,
                                                                  int64_t param,
                                                                  const spanstep_array* weights);
SPANSTEP_API spanstep_status spanstep_optimizer_set_output_array(spanstep_optimizer* optimizer,
                                                                 int64_t param,
                                                                 const spanstep_array* output);
/* values: [count, columns]. Like a view's memory, `rows` stays the caller's, and each step reads
 * and checks it. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_grad_rows(spanstep_optimizer* optimizer,
                                                              int64_t param, const int64_t* rows,
                                                              const spanstep_view* values);

/* The weights to evaluate: the average of a group with average_decay, or a schedule-free rule's. */
SPANSTEP_API spanstep_status spanstep_optimizer_average(spanstep_optimizer* optimizer,
                                                        int64_t param, const spanstep_view* out);
SPANSTEP_API spanstep_status spanstep_optimizer_average_array(spanstep_optimizer* optimizer,
                                                              int64_t param,
                                                              const spanstep_array* out);

SPANSTEP_API spanstep_status spanstep_optimizer_scratch_bytes(const spanstep_optimizer* optimizer,
                                                              int64_t* bytes);
/* NULL and 0 return to the optimizer's own scratch. */
SPANSTEP_API spanstep_status spanstep_optimizer_set_scratch(spanstep_optimizer* optimizer,
                                                            void* memory, int64_t bytes);

/* `options` and `report` may be NULL. */
SPANSTEP_API spanstep_status spanstep_optimizer_step(spanstep_optimizer* optimizer,
                                                     const spanstep_step_options* options,
                                                     spanstep_step_report* report);
SPANSTEP_API spanstep_status spanstep_optimizer_step_param(spanstep_optimizer* optimizer,
                                                           int64_t param,
                                                           const spanstep_step_options* options,
                                                           spanstep_step_report* report);
/* How many parameters the last step moved. */
SPANSTEP_API spanstep_status spanstep_optimizer_stepped(const spanstep_optimizer* optimizer,
                                                        int64_t* count);
/* The guard alone: SPANSTEP_SKIPPED if it would refuse these gradients. */
SPANSTEP_API spanstep_status spanstep_optimizer_check_gradients(spanstep_optimizer* optimizer,
                                                                double grad_scale,
                                                                spanstep_step_report* report);
/* The only call that writes to gradients. */
SPANSTEP_API spanstep_status spanstep_optimizer_zero_grad(spanstep_optimizer* optimizer);

/* From the last step with collect_stats that moved the parameter; an error if there was none. */
SPANSTEP_API spanstep_status spanstep_optimizer_get_stats(const spanstep_optimizer* optimizer,
                                                          int64_t param,
                                                          spanstep_param_stats* stats);

SPANSTEP_API spanstep_status spanstep_optimizer_save(const spanstep_optimizer* optimizer,
                                                     const char* path);
SPANSTEP_API spanstep_status spanstep_optimizer_load(spanstep_optimizer* optimizer,
                                                     const char* path);
SPANSTEP_API spanstep_status
spanstep_optimizer_checkpoint_bytes(const spanstep_optimizer* optimizer, int64_t* bytes);
SPANSTEP_API spanstep_status spanstep_optimizer_save_memory(const spanstep_optimizer* optimizer,
                                                            void* memory, int64_t bytes);
/* {"weights": true, "metadata": {"epoch": "3"}}. The load's report has the metadata. */
SPANSTEP_API spanstep_status spanstep_optimizer_save_with(const spanstep_optimizer* optimizer,
                                                          const char* path, const char* options);
SPANSTEP_API spanstep_status spanstep_optimizer_checkpoint_bytes_with(
    const spanstep_optimizer* optimizer, const char* options, int64_t* bytes);
SPANSTEP_API spanstep_status spanstep_optimizer_save_memory_with(
    const spanstep_optimizer* optimizer, void* memory, int64_t bytes, const char* options);
/* Options: partial, keep_options, weights. */
SPANSTEP_API spanstep_status spanstep_optimizer_load_with(spanstep_optimizer* optimizer,
                                                          const char* path, const char* options);
SPANSTEP_API spanstep_status spanstep_optimizer_load_memory(spanstep_optimizer* optimizer,
                                                            const void* memory, int64_t bytes,
                                                            const char* options);
/* What the last load did, as the JSON of docs/c-api.md. It is valid until the next call on the
 * optimizer. */
SPANSTEP_API spanstep_status spanstep_optimizer_load_report(spanstep_optimizer* optimizer,
                                                            const char** report);

/* A step's lr_scale under {"schedule": "cosine", "warmup_steps": 100, "total_steps": 5000};
 * the other schedules are "linear", "wsd" and "constant". */
SPANSTEP_API spanstep_status spanstep_schedule(const char* schedule, int64_t step,
                                               double* lr_scale);

/* Dynamic loss scaling: advances both numbers after a step. Start them at 65536 and 0. Options:
 * growth_factor, backoff_factor, growth_interval. */
SPANSTEP_API spanstep_status spanstep_loss_scale(const char* options, int32_t applied,
                                                 double* scale, int64_t* good_steps);

/* ---- The stateless call ---- */

/* A parsed rule. It never changes, so threads may share it. */
typedef struct spanstep_rule spanstep_rule;

/* Start from SPANSTEP_UPDATE_DEFAULTS. */
typedef struct {
  double lr_scale;
  double grad_scale;
  uint64_t seed;
  const spanstep_view* output;       /* May be NULL. */
  const spanstep_executor* executor; /* May be NULL. */
  int32_t part;
  int32_t parts;
  const spanstep_shard* shard; /* May be NULL. */
} spanstep_update_options;
#define SPANSTEP_UPDATE_DEFAULTS \
  { 1.0, 1.0, 0, 0, 0, 0, 1, 0 }

/* The JSON of a group, and optionally check_finite, threads and isa. */
SPANSTEP_API spanstep_status spanstep_rule_create(const char* options, spanstep_rule** out);
SPANSTEP_API spanstep_status spanstep_rule_create_custom(const spanstep_custom_rule* rule,
                                                         const char* options, spanstep_rule** out);
SPANSTEP_API void spanstep_rule_destroy(spanstep_rule* rule);
SPANSTEP_API spanstep_status spanstep_rule_state_bytes(const spanstep_rule* rule,
                                                       const spanstep_view* weights,
                                                       int64_t* bytes);
/* Lays the state out in `memory`, by columns if the weights are. With NULL and 0 it only describes
 * the tensors, and the host sets each one's `data`. */
SPANSTEP_API spanstep_status spanstep_rule_state(const spanstep_rule* rule,
                                                 const spanstep_view* weights, void* memory,
                                                 int64_t bytes, spanstep_state* state);
/* Here and below, `options` may be NULL. */
SPANSTEP_API spanstep_status spanstep_rule_scratch_bytes(const spanstep_rule* rule,
                                                         const spanstep_view* weights,
                                                         const spanstep_update_options* options,
                                                         int64_t* bytes);
/* `step` counts from 1. */
SPANSTEP_API spanstep_status spanstep_rule_update(const spanstep_rule* rule,
                                                  const spanstep_view* weights,
                                                  const spanstep_view* grad,
                                                  const spanstep_state* state, void* scratch,
                                                  int64_t scratch_bytes, int64_t step,
                                                  const spanstep_update_options* options);

/* ---- Sharding over the host's own transport. spanstep/mpi_c_api.h has it for MPI. ---- */

/* Three blocking collectives, which return 0 on success. A buffer holds one part for each rank, end
 * to end; the sizes are their bytes. */
typedef struct {
  int (*all_to_all)(void* host, const void* out, const int64_t* out_sizes, void* in,
                    const int64_t* in_sizes);
  int (*all_gather)(void* host, void* parts, const int64_t* sizes); /* In place. */
  int (*broadcast)(void* host, void* data, int64_t bytes, int32_t root);
  void* host;
  int32_t rank;
  int32_t ranks;
} spanstep_transport;

/* All ranks call this together. The struct is copied. */
SPANSTEP_API spanstep_status spanstep_optimizer_create_sharded(const spanstep_transport* transport,
                                                               const char* options,
                                                               spanstep_optimizer** out);
/* In place of a collective call: makes the other ranks' call fail, with the reason. */
SPANSTEP_API spanstep_status spanstep_optimizer_cancel(const spanstep_optimizer* optimizer,
                                                       const char* reason);
/* Here and below, NULL for `shards` asks for the count alone. */
SPANSTEP_API spanstep_status spanstep_optimizer_get_shards(const spanstep_optimizer* optimizer,
                                                           spanstep_shard* shards, int64_t capacity,
                                                           int64_t* count);
/* `rules` and `weights` have an entry for each parameter. */
SPANSTEP_API spanstep_status spanstep_plan_shards(const spanstep_rule* const* rules,
                                                  const spanstep_view* weights, int64_t params,
                                                  int32_t ranks, spanstep_shard* shards,
                                                  int64_t capacity, int64_t* count);
SPANSTEP_API spanstep_status spanstep_shard_view(const spanstep_shard* shard,
                                                 const spanstep_view* whole, spanstep_view* part);

/* ---- The quantizer ---- */

typedef struct spanstep_lut spanstep_lut;

/* Options: bits, group_size, segment_count, refine_steps, preconditioner, precondition_strength,
 * fit, codebook_dtype, threads, isa. */
SPANSTEP_API spanstep_status spanstep_lut_create(const char* options, spanstep_lut** out);
SPANSTEP_API void spanstep_lut_destroy(spanstep_lut* lut);
SPANSTEP_API spanstep_status spanstep_lut_set_executor(spanstep_lut* lut,
                                                       const spanstep_executor* executor);

/* values: [tokens, dim] or [pages, tokens, dim]. Per page, codes: [tokens, groups, group_size];
 * codebooks: [groups, segments, 2^bits]. This gives both lengths, in entries. */
SPANSTEP_API spanstep_status spanstep_lut_sizes(const spanstep_lut* lut,
                                                const spanstep_view* values, int64_t* codes,
                                                int64_t* codebooks);
SPANSTEP_API spanstep_status spanstep_lut_quantize(spanstep_lut* lut, const spanstep_view* values,
                                                   uint8_t* codes, float* codebooks);
SPANSTEP_API spanstep_status spanstep_lut_dequantize(spanstep_lut* lut, const uint8_t* codes,
                                                     const float* codebooks,
                                                     const spanstep_view* out);
/* From pages of `page_tokens` tokens, as many as `out` holds from `first_token` on. */
SPANSTEP_API spanstep_status spanstep_lut_dequantize_range(spanstep_lut* lut, const uint8_t* codes,
                                                           const float* codebooks,
                                                           int64_t page_tokens, int64_t first_token,
                                                           const spanstep_view* out);
/* One group: `codes` has the shape of `out`, and there is one codebook, one per segment of a
 * matrix, or one per element of a flat view. */
SPANSTEP_API spanstep_status spanstep_lut_decode_group(spanstep_lut* lut, const uint8_t* codes,
                                                       const float* codebooks,
                                                       int64_t codebook_count,
                                                       const spanstep_view* out);

/* The two halves of quantizing, and its error. */
typedef struct {
  double mean_squared_error;
  double largest_error;
  double bits_per_value;
} spanstep_lut_report;
SPANSTEP_API spanstep_status spanstep_lut_fit(spanstep_lut* lut, const spanstep_view* values,
                                              float* codebooks);
SPANSTEP_API spanstep_status spanstep_lut_encode(spanstep_lut* lut, const spanstep_view* values,
                                                 const float* codebooks, uint8_t* codes);
SPANSTEP_API spanstep_status spanstep_lut_measure(spanstep_lut* lut, const spanstep_view* values,
                                                  const uint8_t* codes, const float* codebooks,
                                                  spanstep_lut_report* report);

/* ---- Packed pages ---- */

typedef struct spanstep_page spanstep_page;

typedef struct {
  const void* stored; /* The page's bytes, valid as long as it is. */
  int64_t bytes;
  int64_t tokens;
  int64_t dim;
} spanstep_page_info;

/* From values of [tokens, dim], or from stored bytes, which are checked and copied. */
SPANSTEP_API spanstep_status spanstep_lut_pack(spanstep_lut* lut, const spanstep_view* values,
                                               spanstep_page** out);
SPANSTEP_API spanstep_status spanstep_page_create(const void* stored, int64_t bytes,
                                                  spanstep_page** out);
SPANSTEP_API void spanstep_page_destroy(spanstep_page* page);
SPANSTEP_API spanstep_status spanstep_page_describe(const spanstep_page* page,
                                                    spanstep_page_info* info);
SPANSTEP_API spanstep_status spanstep_lut_unpack(spanstep_lut* lut, const spanstep_page* page,
                                                 int64_t first_token, const spanstep_view* out);
/* queries: [n, dim]; out: [n, tokens]. */
SPANSTEP_API spanstep_status spanstep_lut_scores(spanstep_lut* lut, const spanstep_page* keys,
                                                 const spanstep_view* queries,
                                                 const spanstep_view* out);
/* weights: [n, tokens]; out: [n, dim]. */
SPANSTEP_API spanstep_status spanstep_lut_mix(spanstep_lut* lut, const spanstep_page* values,
                                              const spanstep_view* weights,
                                              const spanstep_view* out);

/* ---- One layer's KV cache ---- */

typedef struct spanstep_kv spanstep_kv;

/* Options: kv_heads and head_dim, which are required; key_bits, value_bits, page_tokens,
 * sink_tokens, value_dim, open_dtype, draft_tokens, window_tokens, soft_cap, faint_share, threads,
 * isa. */
SPANSTEP_API spanstep_status spanstep_kv_create(const char* options, spanstep_kv** out);
/* The fork shares the cache's memory until one of them grows, and has the same executor. The two
 * may then run on different threads, and be destroyed in any order. */
SPANSTEP_API spanstep_status spanstep_kv_fork(const spanstep_kv* kv, spanstep_kv** out);
SPANSTEP_API void spanstep_kv_destroy(spanstep_kv* kv);
SPANSTEP_API spanstep_status spanstep_kv_set_executor(spanstep_kv* kv,
                                                      const spanstep_executor* executor);
/* Caches that share scratch must not run at the same time. */
SPANSTEP_API spanstep_status spanstep_kv_share_scratch(spanstep_kv* kv, const spanstep_kv* other);
/* Observes, appends and attends, with the shapes of those three calls, for any number of new
 * tokens. Each query sees what it would have seen had the tokens come one at a time. After an
 * error, the cache and out are as they were. */
SPANSTEP_API spanstep_status spanstep_kv_extend(spanstep_kv* kv, const spanstep_view* queries,
                                                const spanstep_view* keys,
                                                const spanstep_view* values, double scale,
                                                const spanstep_view* out);
/* keys: [kv_heads, tokens, head_dim]; values: [kv_heads, tokens, value_dim]. */
SPANSTEP_API spanstep_status spanstep_kv_append(spanstep_kv* kv, const spanstep_view* keys,
                                                const spanstep_view* values);
SPANSTEP_API spanstep_status spanstep_kv_read(spanstep_kv* kv, int64_t first_token,
                                              const spanstep_view* keys,
                                              const spanstep_view* values);
/* Queries of either rank below, which inform the pages that close afterwards. */
SPANSTEP_API spanstep_status spanstep_kv_observe(spanstep_kv* kv, const spanstep_view* queries);
/* queries: [query_heads, head_dim] for the last token, or [query_heads, n, head_dim] for the last
 * n, each of which sees the tokens up to its own. out: the same with value_dim. Consecutive query
 * heads share a KV head. */
SPANSTEP_API spanstep_status spanstep_kv_attend(spanstep_kv* kv, const spanstep_view* queries,
                                                double scale, const spanstep_view* out);
/* The same within a range of tokens. log_sum_exp: NULL, or f32 with a number for each query. */
SPANSTEP_API spanstep_status spanstep_kv_attend_part(spanstep_kv* kv, const spanstep_view* queries,
                                                     double scale, int64_t first_token,
                                                     int64_t token_count, const spanstep_view* out,
                                                     const spanstep_view* log_sum_exp);
/* The tokens from `first` up to, but without, `end`. */
typedef struct {
  int64_t first;
  int64_t end;
} spanstep_kv_range;
/* Attention under a mask: the queries of token i see nothing outside ranges[i]. The first is
 * spanstep_kv_extend. In the second, the queries' tokens need not be in this cache, and see all of
 * their ranges. log_sum_exp may be NULL. */
SPANSTEP_API spanstep_status spanstep_kv_extend_within(
    spanstep_kv* kv, const spanstep_view* queries, const spanstep_view* keys,
    const spanstep_view* values, double scale, const spanstep_kv_range* ranges,
    const spanstep_view* out, const spanstep_view* log_sum_exp);
SPANSTEP_API spanstep_status spanstep_kv_attend_within(spanstep_kv* kv,
                                                       const spanstep_view* queries, double scale,
                                                       const spanstep_kv_range* ranges,
                                                       const spanstep_view* out,
                                                       const spanstep_view* log_sum_exp);
/* Removes tokens after the sinks. Later ones move down. */
SPANSTEP_API spanstep_status spanstep_kv_erase(spanstep_kv* kv, spanstep_kv_range range);
SPANSTEP_API spanstep_status spanstep_kv_truncate(spanstep_kv* kv, int64_t tokens);
SPANSTEP_API spanstep_status spanstep_kv_tokens(const spanstep_kv* kv, int64_t* tokens);
/* All that the cached tokens occupy. */
SPANSTEP_API spanstep_status spanstep_kv_bytes(const spanstep_kv* kv, int64_t* bytes);
/* All that the cache holds on the heap. What several share is divided among them. */
SPANSTEP_API spanstep_status spanstep_kv_allocated_bytes(const spanstep_kv* kv, int64_t* bytes);
SPANSTEP_API spanstep_status spanstep_kv_save(const spanstep_kv* kv, const char* path);
SPANSTEP_API spanstep_status spanstep_kv_load(spanstep_kv* kv, const char* path);
SPANSTEP_API spanstep_status spanstep_kv_saved_bytes(const spanstep_kv* kv, int64_t* bytes);
SPANSTEP_API spanstep_status spanstep_kv_save_memory(const spanstep_kv* kv, void* memory,
                                                     int64_t bytes);
SPANSTEP_API spanstep_status spanstep_kv_load_memory(spanstep_kv* kv, const void* memory,
                                                     int64_t bytes);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
