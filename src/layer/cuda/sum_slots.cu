#include <cstdint>

#include "formats/cuda/vec8.cuh"
#include "layer/cuda/sum_slots.h"
#include "tokenyard/limits.h"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsAhead = 8;
static_assert(kMaxTopK <= kThreads);

TY_HD int blocks_a_token(const SumSlotsArgs& args) { return ceil_div(args.hidden, 8 * kThreads); }

struct Term {
  int row;  // Negative if it has none.
  float weight;
};

__device__ Term term_of(const SumSlotsArgs& args, int token, int index) {
  const std::int64_t id = args.ids.integer(token, index);
  const float weight = args.topk_weights ? args.topk_weights.real(token, index) : 1.0F;
  if (id < 0) return {-1, 0.0F};
  if (id < args.experts) return {token * args.top_k + index, weight};
  args.errors->note_bad_id(id, args.experts);
  return {-1, quiet_nan()};
}

template <DType kType>
__device__ void add_biases(const SumSlotsArgs& args, int token, int column, Vec8& sums) {
  Vec8 first;
  Vec8 second = {};
  unpack_vec8<kType>(load_vec8(args.bias[0], token, column, args.hidden), first);
  if (args.bias[1]) unpack_vec8<kType>(load_vec8(args.bias[1], token, column, args.hidden), second);
  unpack_vec8<kType>(pack_vec8<kType>(sums), sums);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = first[i] + second[i] + sums[i];
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) sum_slots_kernel(const __grid_constant__ SumSlotsArgs args) {
  __shared__ Term terms[kMaxTopK];
  const int thread = static_cast<int>(threadIdx.x);
  const int token = static_cast<int>(blockIdx.x) / blocks_a_token(args);
  const int column = (static_cast<int>(blockIdx.x) % blocks_a_token(args) * kThreads + thread) * 8;
  Term own = thread < args.top_k ? term_of(args, token, thread) : Term{-1, 0.0F};
  if (own.row >= 0 && args.positions != nullptr) own.row = args.positions[own.row];
  if (thread < kMaxTopK) terms[thread] = own;
  __syncthreads();
  // The ids and the positions were complete before the kernel ahead of this one began.
  await_previous_kernel();
  if (column >= args.hidden) return;

  Vec8 sums = {};
#pragma unroll 1
  for (int first = 0; first < args.top_k; first += kLoadsAhead) {
    uint4 loaded[kLoadsAhead];
#pragma unroll
    for (int i = 0; i < kLoadsAhead; ++i) {
      const int row = terms[first + i].row;
      loaded[i] = row < 0 ? uint4{} : *reinterpret_cast<const uint4*>(args.rows.row(row).data + 2 * column);
    }
#pragma unroll
    for (int i = 0; i < kLoadsAhead; ++i) {
      Vec8 values;
      unpack_vec8<kType>(loaded[i], values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(terms[first + i].weight, values[j], sums[j]);
    }
  }
  if (args.bias[0]) add_biases<kType>(args, token, column, sums);
  store_vec8(pack_vec8<kType>(sums), args.out, token, column, args.hidden);
}

const Kernel<SumSlotsArgs> kBFloat16Sum(sum_slots_kernel<DType::kBFloat16>);
const Kernel<SumSlotsArgs> kFloat16Sum(sum_slots_kernel<DType::kFloat16>);

}  // namespace

void sum_slots(const Queue& queue, const SumSlotsArgs& args) {
  const auto& kernel = args.out.dtype == DType::kBFloat16 ? kBFloat16Sum : kFloat16Sum;
  kernel.launch(queue, {args.tokens * blocks_a_token(args), kThreads}, args);
}

}  // namespace tokenyard::gpu
