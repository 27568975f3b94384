/* A layer in its three steps, on two ranks that are threads, checked against a plain loop.
 *
 *   cmake -S examples/c -B build/c -DCMAKE_PREFIX_PATH=/where/tokenyard/is && cmake --build build/c
 *   build/c/layer [cpu|gpu]
 */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tokenyard.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { RANKS = 2, EXPERTS = 8, OWN = EXPERTS / RANKS, TOP_K = 2, TOKENS = 16, HIDDEN = 128, INNER = 64 };

typedef uint16_t bfloat16; /* The upper half of a float. */

typedef struct {
  bfloat16 gate_up[OWN][2 * INNER][HIDDEN];
  bfloat16 down[OWN][HIDDEN][INNER];
  bfloat16 x[TOKENS][HIDDEN];
  int32_t ids[TOKENS][TOP_K];
  float weights[TOKENS][TOP_K];
  bfloat16 out[TOKENS][HIDDEN];
} Memory;

typedef struct {
  ty_rank_group* group;
  int32_t device;
  Memory* memory; /* On that device. */
} Rank;

static Memory on_host[RANKS];

static void check(ty_status status) {
  if (status == TY_SUCCESS) return;
  fprintf(stderr, "%s\n", ty_last_error()->message);
  exit(1);
}

static void* run_rank(void* argument) {
  const Rank* rank = argument;
  Memory* memory = rank->memory;
  const int32_t device = rank->device;
  const ty_tensor gate_up = TY_TENSOR_INIT(memory->gate_up, TY_BFLOAT16, device, 3, OWN, 2 * INNER, HIDDEN);
  const ty_tensor down = TY_TENSOR_INIT(memory->down, TY_BFLOAT16, device, 3, OWN, HIDDEN, INNER);
  const ty_tensor x = TY_TENSOR_INIT(memory->x, TY_BFLOAT16, device, 2, TOKENS, HIDDEN);
  const ty_tensor ids = TY_TENSOR_INIT(memory->ids, TY_INT32, device, 2, TOKENS, TOP_K);
  const ty_tensor weights = TY_TENSOR_INIT(memory->weights, TY_FLOAT32, device, 2, TOKENS, TOP_K);
  const ty_tensor out = TY_TENSOR_INIT(memory->out, TY_BFLOAT16, device, 2, TOKENS, HIDDEN);

  ty_exchange_config config = TY_EXCHANGE_CONFIG_INIT;
  config.num_experts = EXPERTS;
  config.top_k = TOP_K;
  config.hidden = HIDDEN;
  config.max_tokens = TOKENS;
  config.device = device;
  ty_exchange* exchange;
  check(ty_exchange_create(rank->group, &config, &exchange));

  /* The nulls are the default options and context. A context would give a stream or an allocator. */
  ty_rows* rows;
  ty_route* route;
  check(ty_dispatch(exchange, &x, &ids, &weights, NULL, NULL, &rows, &route));

  /* The experts write their results over the rows. */
  ty_expert_weights experts = TY_EXPERT_WEIGHTS_INIT;
  experts.gate_up = &gate_up;
  experts.down = &down;
  const ty_tensor* y = ty_rows_values(rows);
  check(ty_experts(y, &experts, ty_route_groups(route), NULL, NULL, y));

  ty_combine_options options = TY_COMBINE_OPTIONS_INIT;
  options.weights = ty_rows_weights(rows);
  check(ty_combine(exchange, y, route, &options, NULL, &out));
  check(ty_exchange_check(exchange, NULL));

  ty_rows_destroy(rows);
  ty_route_destroy(route);
  ty_exchange_destroy(exchange);
  return NULL;
}

static void run_ranks(int32_t device, Memory* memory) {
  ty_rank_group* groups[RANKS];
  Rank ranks[RANKS];
  pthread_t threads[RANKS];
  check(ty_local_group(RANKS, groups));
  for (int r = 0; r < RANKS; ++r) {
    ranks[r] = (Rank){groups[r], device, &memory[r]};
    if (pthread_create(&threads[r], NULL, run_rank, &ranks[r]) != 0) abort();
  }
  for (int r = 0; r < RANKS; ++r) {
    pthread_join(threads[r], NULL);
    ty_rank_group_destroy(groups[r]);
  }
}

#ifdef WITH_CUDA
static void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  fprintf(stderr, "%s\n", cudaGetErrorString(status));
  exit(1);
}

static void run_on_gpu(void) {
  void* on_gpu;
  check_cuda(cudaMalloc(&on_gpu, sizeof on_host));
  check_cuda(cudaMemcpy(on_gpu, on_host, sizeof on_host, cudaMemcpyHostToDevice));
  run_ranks(0, on_gpu);
  check_cuda(cudaMemcpy(on_host, on_gpu, sizeof on_host, cudaMemcpyDeviceToHost));
  check_cuda(cudaFree(on_gpu));
}
#else
static void run_on_gpu(void) {
  fprintf(stderr, "This tokenyard was built without CUDA.\n");
  exit(1);
}
#endif

typedef union {
  float value;
  uint32_t bits;
} Float;

static float widen(bfloat16 value) { return (Float){.bits = (uint32_t)value << 16}.value; }

static void randomise(void* values, size_t bytes, float scale) {
  for (size_t i = 0; i < bytes / sizeof(bfloat16); ++i)
    ((bfloat16*)values)[i] = (Float){scale * (float)(rand() % 201 - 100) / 100}.bits >> 16;
}

static float dot(const bfloat16* a, const bfloat16* b) {
  float sum = 0;
  for (int i = 0; i < HIDDEN; ++i) sum += widen(a[i]) * widen(b[i]);
  return sum;
}

/* The distance of a token's result from the right one, as a share of that one's length. */
static float error_of(const Memory* own, int token) {
  float right[HIDDEN] = {0};
  for (int slot = 0; slot < TOP_K; ++slot) {
    const Memory* owner = &on_host[own->ids[token][slot] / OWN];
    const int expert = own->ids[token][slot] % OWN;
    for (int i = 0; i < INNER; ++i) {
      const float gate = dot(owner->gate_up[expert][i], own->x[token]);
      const float up = dot(owner->gate_up[expert][INNER + i], own->x[token]);
      const float intermediate = own->weights[token][slot] * gate / (1 + expf(-gate)) * up;
      for (int h = 0; h < HIDDEN; ++h) right[h] += widen(owner->down[expert][h][i]) * intermediate;
    }
  }
  float distance = 0, length = 0;
  for (int h = 0; h < HIDDEN; ++h) {
    distance = hypotf(distance, widen(own->out[token][h]) - right[h]);
    length = hypotf(length, right[h]);
  }
  return distance / length;
}

int main(int argc, char** argv) {
  const char* where = argc > 1 ? argv[1] : "cpu";
  for (Memory* own = on_host; own < on_host + RANKS; ++own) {
    randomise(own->gate_up, sizeof own->gate_up, 0.2F);
    randomise(own->down, sizeof own->down, 0.2F);
    randomise(own->x, sizeof own->x, 1);
    for (int token = 0; token < TOKENS; ++token) {
      for (int slot = 0; slot < TOP_K; ++slot) {
        own->ids[token][slot] = rand() % EXPERTS;
        own->weights[token][slot] = (float)(1 + rand() % 9) / 10;
      }
    }
  }

  if (strcmp(where, "cpu") == 0) {
    run_ranks(TY_CPU, on_host);
  } else if (strcmp(where, "gpu") == 0) {
    run_on_gpu();
  } else {
    fprintf(stderr, "Usage: %s [cpu|gpu]\n", argv[0]);
    return 2;
  }

  int good = 0;
  for (int i = 0; i < RANKS * TOKENS; ++i) good += error_of(&on_host[i / TOKENS], i % TOKENS) < 0.02F;
  printf("tokenyard %d on the %s: %d of %d tokens are right.\n", ty_version(), where, good, RANKS * TOKENS);
  return good != RANKS * TOKENS;
}
