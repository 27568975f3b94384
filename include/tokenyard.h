/* The C interface. Each call is that of the same name in the C++ headers, which say more about it.
 *
 * - A call that fails returns a status other than TY_SUCCESS, and ty_last_error() has the details.
 * - A struct starts with its size. Begin with its _INIT macro, which gives the defaults, and then set fields.
 *   A library that is newer than the caller uses its defaults for the fields past `size`. An older one
 *   refuses fields that it does not know, unless they are zero.
 * - `options` and `context` may be null, for the defaults. So may whatever is called optional.
 * - Structs are read during the call and not kept. The memory that tensors point to stays the caller's.
 * - A call that has a `type**` parameter makes a handle, or leaves null there if it fails. Give each handle
 *   to its _destroy function, which also takes null. Handles may be destroyed in any order.
 */
#ifndef TOKENYARD_H
#define TOKENYARD_H

#include <stddef.h>
#include <stdint.h>

#define TY_VERSION_MAJOR 0
#define TY_VERSION_MINOR 1
#define TY_VERSION_PATCH 0
#define TY_VERSION (TY_VERSION_MAJOR * 10000 + TY_VERSION_MINOR * 100 + TY_VERSION_PATCH)

#ifdef __cplusplus
extern "C" {
#define TY_NULL nullptr
#else
#define TY_NULL NULL
#endif
#pragma GCC visibility push(default)

/* The library's TY_VERSION. */
int32_t ty_version(void);

/* ---- Errors ---- */

typedef int32_t ty_status;
enum {
  TY_SUCCESS,
  TY_VALUE_ERROR,    /* An argument has a bad value or shape. Nothing was sent. */
  TY_TYPE_ERROR,     /* An argument has a bad type. Nothing was sent. */
  TY_ROUTING_ERROR,  /* An id was num_experts or more. Its token came back as NaN. */
  TY_CAPACITY_ERROR, /* More rows arrived than the capacity. Their tokens came back as NaN. */
  TY_MISMATCH_ERROR, /* Ranks made different calls, and the exchange has stopped. */
  TY_PEER_TIMEOUT,   /* Peers missed the deadline, and the exchange has stopped. */
  TY_OUT_OF_MEMORY,  /* In the caller's allocator, or on the host. */
  TY_SYSTEM_ERROR    /* CUDA, the system or the store failed. */
};

typedef struct ty_error {
  size_t size;
  const char* message;
  ty_status status;
  int32_t num_ranks; /* TY_PEER_TIMEOUT: the ranks at fault. */
  const int32_t* ranks;
  int64_t rows_needed; /* TY_CAPACITY_ERROR */
} ty_error;

/* This thread's latest failure. It is never null, and lasts until the thread's next failure. */
const ty_error* ty_last_error(void);

/* ---- Tensors ---- */

enum { TY_CPU = -1 };  /* Any other device is a GPU's index. */
enum { TY_AUTO = -1 }; /* Leaves a number to the library. */

typedef int32_t ty_dtype;
enum { TY_BFLOAT16, TY_FLOAT16, TY_FLOAT32, TY_INT32, TY_INT64, TY_UINT8 };

/* tokenyard/quantize.h has the layouts. Elements and scales of 8 bits or fewer are TY_UINT8. */
typedef int32_t ty_format;
enum {
  TY_PLAIN,
  TY_FP8,
  TY_FP8_BLOCK,
  TY_MXFP8,
  TY_MXFP4,
  TY_NVFP4,
  TY_LOGFMT,
  TY_FP8_ROW,
  TY_INT4_G32,
  TY_INT4_G64,
  TY_INT4_G128
};

/* A view of memory. Rows and weights may be quantised: `data` then holds the elements. */
typedef struct ty_tensor {
  size_t size;
  void* data;
  ty_dtype dtype;
  int32_t device;
  ty_format format;
  int32_t ndim;
  int64_t shape[3];
  const int64_t* strides;              /* Optional: in elements. By default, dense and row-major. */
  const struct ty_tensor* scales;      /* For every format but TY_PLAIN. */
  const struct ty_tensor* outer_scale; /* Optional, and for TY_NVFP4 alone. */
  const struct ty_tensor* zero_points; /* Optional, and for the TY_INT4 formats alone. */
} ty_tensor;
/* The shape follows `ndim`. */
#define TY_TENSOR_INIT(data, dtype, device, ndim, ...) \
  {sizeof(ty_tensor), data, dtype, device, TY_PLAIN, ndim, {__VA_ARGS__}, TY_NULL, TY_NULL, TY_NULL, TY_NULL}

/* Expert g has rows starts[g] to starts[g] + counts[g]. Both are int32 [groups], on the rows' device. */
typedef struct ty_groups {
  size_t size;
  const ty_tensor* starts;
  const ty_tensor* counts;
  int64_t expected_rows; /* In a typical group, or 0 if unknown. Only 1 may change the last bits. */
} ty_groups;
#define TY_GROUPS_INIT {sizeof(ty_groups), TY_NULL, TY_NULL, 0}

/* Owns rows that the library allocated. What these functions return lasts as long as it does. */
typedef struct ty_rows ty_rows;
const ty_tensor* ty_rows_values(const ty_rows* rows);
const ty_tensor* ty_rows_weights(const ty_rows* rows); /* float32 [capacity], if a dispatch had weights. */
void ty_rows_destroy(ty_rows* rows);

/* Where a call runs, and where its handles and scratch get their memory. */
typedef struct ty_context {
  size_t size;
  void* stream; /* A cudaStream_t. Unused on the CPU. */
  int64_t sms;  /* The most SMs, or CPU threads, that the call may use. */

  /* Optional, in place of operator new and cudaMallocAsync. `allocate` returns memory that is aligned to 16
   * bytes, or null. `release` gets the same arguments back, maybe while kernels that use the memory are still
   * queued on `stream`. An arena needs no `release`. `user` must last until all the memory is released. */
  void* (*allocate)(void* user, size_t bytes, int32_t device, void* stream);
  void (*release)(void* user, void* data, size_t bytes, int32_t device, void* stream);
  void* user;
} ty_context;
#define TY_CONTEXT_INIT {sizeof(ty_context), TY_NULL, TY_AUTO, TY_NULL, TY_NULL, TY_NULL}

/* ---- Ranks ---- */

/* One rank's membership of a group. Where a call takes one, null is a rank on its own. */
typedef struct ty_rank_group ty_rank_group;

/* The ranks find each other through a key-value store that they share. Its functions may be called from any
 * thread, and must not wait for another rank. They return 0, or else a code for the error's message. */
typedef struct ty_rank_group_config {
  size_t size;
  int32_t rank;
  int32_t num_ranks;
  int (*set)(void* user, const char* key, const void* value, size_t bytes);

  /* Sets `bytes` to the value's length, or to -1 if there is none yet. Copies it if there is room. */
  int (*get)(void* user, const char* key, void* value, size_t room, int64_t* bytes);

  /* Optional. After a failure: from now on, requests should fail rather than take longer than this. */
  void (*limit_waits)(void* user, double seconds);
  void* user;       /* It must last until the group and its exchanges are destroyed. */
  const char* host; /* Optional, in place of TOKENYARD_HOST_ID. */
} ty_rank_group_config;
#define TY_RANK_GROUP_CONFIG_INIT \
  {sizeof(ty_rank_group_config), 0, 1, TY_NULL, TY_NULL, TY_NULL, TY_NULL, TY_NULL}

ty_status ty_rank_group_create(const ty_rank_group_config* config, ty_rank_group** group);

/* Makes members[0] to members[num_ranks - 1], for the threads of this process. */
ty_status ty_local_group(int32_t num_ranks, ty_rank_group** members);
void ty_rank_group_destroy(ty_rank_group* group);

/* ---- The exchange ---- */

typedef struct ty_exchange ty_exchange;

enum { TY_LINK_NCCL, TY_LINK_NVSHMEM };
enum { TY_OVERFLOW_RAISE, TY_OVERFLOW_DROP };

typedef struct ty_exchange_config {
  size_t size;
  int64_t num_experts;
  int64_t top_k;
  int64_t hidden;
  int64_t max_tokens;
  double timeout;    /* Seconds that any one wait for a peer may take. */
  int64_t sms;       /* For calls whose context sets none. */
  int64_t in_flight; /* Calls of each kind that may be started and not yet finished. */
  int32_t device;
  int32_t invariant;   /* Sum in slot order at the source, so that the bits do not depend on the ranks. */
  int32_t on_overflow; /* TY_OVERFLOW_DROP counts the slots that do not fit as unused. */
  int32_t link;        /* Between GPUs that share no memory. By default TOKENYARD_LINK, or else NCCL. */

  /* Optional: the ids of rank 0's experts, then rank 1's and so on, and how many each rank has. */
  const int32_t* placement;
  const int32_t* placement_counts;

  void (*warn)(void* user, const char* message); /* Optional, in place of stderr. */
  void* user;                                    /* It must last until the exchange is destroyed. */
} ty_exchange_config;
/* clang-format off */
#define TY_EXCHANGE_CONFIG_INIT                                                                     \
  {sizeof(ty_exchange_config), 0, 0, 0, 0, 60.0, TY_AUTO, 1, TY_CPU, 0, TY_OVERFLOW_RAISE, TY_AUTO, \
   TY_NULL, TY_NULL, TY_NULL, TY_NULL}
/* clang-format on */

/* Collective over `group`, which is optional. */
ty_status ty_exchange_create(const ty_rank_group* group, const ty_exchange_config* config,
                             ty_exchange** exchange);

/* Waits for this rank's queued calls. */
void ty_exchange_destroy(ty_exchange* exchange);

/* The lists last until the exchange excludes ranks or is destroyed. */
typedef struct ty_exchange_attributes {
  size_t size;
  int32_t rank;
  int32_t num_ranks;
  int32_t num_local_experts;
  int32_t num_excluded;
  const int32_t* local_experts; /* Their ids, in the order of the groups. */
  const int32_t* excluded;
  int64_t window_bytes;
} ty_exchange_attributes;
#define TY_EXCHANGE_ATTRIBUTES_INIT {sizeof(ty_exchange_attributes), 0, 0, 0, 0, TY_NULL, TY_NULL, 0}

ty_status ty_exchange_get_attributes(const ty_exchange* exchange, ty_exchange_attributes* attributes);

/* Waits for the exchange's calls and the context's stream, and returns what the kernels found. */
ty_status ty_exchange_check(ty_exchange* exchange, const ty_context* context);

/* Kernels will set `status`, an int32 [1] on the device that is now zero, when they find such an error. Its
 * memory must last as long as the exchange. */
ty_status ty_exchange_set_status(ty_exchange* exchange, const ty_tensor* status);

/* Collective among the other ranks, which go on without `ranks`. It voids pending calls and routes. */
ty_status ty_exchange_exclude(ty_exchange* exchange, const int32_t* ranks, int32_t num_ranks,
                              const ty_context* context);

/* After any failure, every living rank calls it. All their exchanges on the group go on, without the ranks
 * that do not come within `timeout` seconds, or the exchange's with TY_AUTO. The attributes list those. */
ty_status ty_exchange_recover(ty_exchange* exchange, double timeout, const ty_context* context);

/* ---- Dispatch and combine ---- */

/* Where one dispatch put each slot. What these functions return lasts as long as it does. */
typedef struct ty_route ty_route;
const ty_groups* ty_route_groups(const ty_route* route);
const ty_tensor* ty_route_rows_needed(const ty_route* route); /* int32 [1]: the capacity that is enough. */
void ty_route_destroy(ty_route* route);

typedef struct ty_dispatch_options {
  size_t size;
  const ty_route* route; /* Optional: an earlier route to send along, in place of topk_ids. */
  int64_t align;         /* Each group starts at a multiple of this. */
  int64_t max_tokens;    /* A bound on this call's tokens, on every rank. */
  int64_t capacity;      /* Rows to allocate. If set, the host never waits for the counts. */
  int64_t group_stride;  /* Group g starts at g times this, in place of align and capacity. */
  ty_format format;      /* Quantises a plain x on its way out. */
  int16_t round_scale;   /* Rounds float32 scales up to powers of two. */
  int16_t column_scales; /* Makes each block's scales contiguous down the rows. */
} ty_dispatch_options;
#define TY_DISPATCH_OPTIONS_INIT \
  {sizeof(ty_dispatch_options), TY_NULL, 1, TY_AUTO, TY_AUTO, TY_AUTO, TY_PLAIN, 0, 0}

/* `x` is [tokens, hidden]. `topk_ids` and the optional `topk_weights` are [tokens, top_k]. The rows are
 * [capacity, hidden]. */
ty_status ty_dispatch(ty_exchange* exchange, const ty_tensor* x, const ty_tensor* topk_ids,
                      const ty_tensor* topk_weights, const ty_dispatch_options* options,
                      const ty_context* context, ty_rows** rows, ty_route** route);

typedef struct ty_combine_options {
  size_t size;
  const ty_tensor* weights; /* Optional: [capacity]. Without them the sum is plain. */
  int64_t format;           /* TY_FP8 or TY_LOGFMT compresses the rows that travel. */

  /* Each optional: [tokens, hidden], which the sums start from. One may be `out`. */
  const ty_tensor* bias;
  const ty_tensor* second_bias;
} ty_combine_options;
#define TY_COMBINE_OPTIONS_INIT {sizeof(ty_combine_options), TY_NULL, TY_PLAIN, TY_NULL, TY_NULL}

/* `y` is [capacity, hidden] and `out` is [tokens, hidden]. */
ty_status ty_combine(ty_exchange* exchange, const ty_tensor* y, const ty_route* route,
                     const ty_combine_options* options, const ty_context* context, const ty_tensor* out);

/* A call whose sending half is done. Finish it once, in any order, from any thread and on any stream. */
typedef struct ty_pending ty_pending;
void ty_pending_destroy(ty_pending* pending);

ty_status ty_start_dispatch(ty_exchange* exchange, const ty_tensor* x, const ty_tensor* topk_ids,
                            const ty_tensor* topk_weights, const ty_dispatch_options* options,
                            const ty_context* context, ty_pending** pending);
ty_status ty_finish_dispatch(ty_pending* pending, const ty_context* context, ty_rows** rows,
                             ty_route** route);

/* The finish fills `out`. */
ty_status ty_start_combine(ty_exchange* exchange, const ty_tensor* y, const ty_route* route,
                           const ty_combine_options* options, const ty_context* context, const ty_tensor* out,
                           ty_pending** pending);
ty_status ty_finish_combine(ty_pending* pending, const ty_context* context);

/* ---- The experts and the layer ---- */

typedef struct ty_quantize_options {
  size_t size;
  const ty_tensor* outer_scale; /* Optional, for TY_NVFP4: float32 [n], in place of each row's own. */
  int64_t matrix_rows;          /* TY_FP8_BLOCK: x is a stack of matrices of this many rows. */
  int64_t round_scale;          /* Rounds float32 scales up to powers of two. */
  int64_t zero_points;          /* TY_INT4: gives each block a zero point. */
} ty_quantize_options;
#define TY_QUANTIZE_OPTIONS_INIT {sizeof(ty_quantize_options), TY_NULL, TY_AUTO, 0, 0}

/* `x` is [n, k]. */
ty_status ty_quantize(const ty_tensor* x, ty_format format, const ty_quantize_options* options,
                      const ty_context* context, ty_rows** rows);

typedef struct ty_gemm_options {
  size_t size;
  const ty_tensor* bias; /* Optional: [groups, n] */
  int64_t format;        /* Of the rows that enter the GEMM. */
} ty_gemm_options;
#define TY_GEMM_OPTIONS_INIT {sizeof(ty_gemm_options), TY_NULL, TY_PLAIN}

/* `rows` is [capacity, k], `w` is [groups, n, k] and `out` is [capacity, n]. Its rows in no group stay
 * untouched. */
ty_status ty_grouped_gemm(const ty_tensor* rows, const ty_tensor* w, const ty_groups* groups,
                          const ty_gemm_options* options, const ty_context* context, const ty_tensor* out);

/* tokenyard/activation.h has the formulas. The last three have no gate. */
enum { TY_SWIGLU, TY_GEGLU, TY_GEGLU_TANH, TY_SITU, TY_RELU, TY_RELU2, TY_GELU };

/* One rank's experts. */
typedef struct ty_expert_weights {
  size_t size;
  const ty_tensor* gate_up;      /* [experts, 2 * inner, hidden]; `inner` rows with `up` or with no gate. */
  const ty_tensor* down;         /* [experts, hidden, inner] */
  const ty_tensor* up;           /* Optional: [experts, inner, hidden]. Then `gate_up` is only the gate. */
  const ty_tensor* gate_up_bias; /* Optional: [experts, 2 * inner], or [experts, inner] with no gate. */
  const ty_tensor* down_bias;    /* Optional: [experts, hidden] */
  int32_t activation;
  int32_t interleaved; /* Gate and up rows alternate, rather than filling a half each. */
  double alpha;
  double limit; /* 0 is none. */
  double up_offset;
} ty_expert_weights;
#define TY_EXPERT_WEIGHTS_INIT \
  {sizeof(ty_expert_weights), TY_NULL, TY_NULL, TY_NULL, TY_NULL, TY_NULL, TY_SWIGLU, 0, 1.0, 0.0, 0.0}

typedef struct ty_experts_options {
  size_t size;
  const ty_tensor* weights; /* Optional: float32 [capacity], which scales each row's result. */
  int64_t format;           /* Of the rows that enter each GEMM. */
} ty_experts_options;
#define TY_EXPERTS_OPTIONS_INIT {sizeof(ty_experts_options), TY_NULL, TY_PLAIN}

/* `rows` and `out` are [capacity, hidden], and may be the same. Rows in no group stay untouched. */
ty_status ty_experts(const ty_tensor* rows, const ty_expert_weights* weights, const ty_groups* groups,
                     const ty_experts_options* options, const ty_context* context, const ty_tensor* out);

typedef struct ty_moe_options {
  size_t size;
  int64_t max_tokens; /* These two are as in dispatch. */
  int64_t capacity;
  int64_t format; /* Of the rows that enter each GEMM. */

  const ty_tensor* bias;           /* Optional: [tokens, hidden], which the sums start from. */
  const ty_expert_weights* shared; /* Optional: one expert that takes every token. */

  int64_t invariant; /* A token's bits depend on no other token. An exchange must itself be invariant. */
} ty_moe_options;
#define TY_MOE_OPTIONS_INIT {sizeof(ty_moe_options), TY_AUTO, TY_AUTO, TY_PLAIN, TY_NULL, TY_NULL, 0}

/* Dispatch, the experts and combine. `exchange` is optional: without one, every expert is local. */
ty_status ty_moe(ty_exchange* exchange, const ty_tensor* x, const ty_tensor* topk_ids,
                 const ty_tensor* topk_weights, const ty_expert_weights* weights,
                 const ty_moe_options* options, const ty_context* context, const ty_tensor* out);

/* ---- The router ---- */

enum { TY_SOFTMAX, TY_SIGMOID, TY_SQRT_SOFTPLUS };

typedef struct ty_router_options {
  size_t size;
  const ty_tensor* bias; /* Optional: [experts]. It steers the choice, but not the weights. */
  int64_t groups;        /* A token chooses within the best top_groups of this many runs of experts. */
  int64_t top_groups;
  int64_t group_top; /* A group counts as the sum of this many of its best. */
  int32_t scoring;
  int32_t renormalize;
  double scale;
} ty_router_options;
#define TY_ROUTER_OPTIONS_INIT {sizeof(ty_router_options), TY_NULL, TY_AUTO, TY_AUTO, 2, TY_SOFTMAX, 0, 1.0}

/* C++'s route(). `logits` is [tokens, experts]. The choices' values are topk_ids, and their weights are
 * topk_weights. */
ty_status ty_choose_experts(const ty_tensor* logits, int64_t top_k, const ty_router_options* options,
                            const ty_context* context, ty_rows** choices);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
