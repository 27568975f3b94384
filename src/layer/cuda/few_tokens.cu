// The first kernel gives each warp one expert's gate and up for 8 columns. The second gives each block 16
// columns of the result, and its warps the experts, so the block can weight and sum them itself. It starts on
// its weights while the first runs.
#include <algorithm>

#include "formats/minifloat.h"
#include "gemm/common/activate.h"
#include "gemm/common/cuda/args.h"
#include "layer/cuda/few_tokens.h"
#include "layer/cuda/warp_gemm.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kMaxWarps = 8;

// Slots that have one expert, and so read its weights together.
struct ExpertBatch {
  int expert = -1;
  int size = 0;
  int slot = 0;  // Lane j has the batch's j-th slot.

  // Which of the batch's slots this lane's accumulators j and j + 2 belong to.
  __device__ static int position(int j) { return lane_index() % 4 * 2 + j; }
  __device__ int slot_of(int j) const { return __shfl_sync(kAllLanes, slot, position(j)); }
};

// Every slot's expert, across a warp.
class Slots {
 public:
  __device__ explicit Slots(const FewTokensArgs& args) : max_size_(args.tokens) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = i * kWarp + lane_index();
      const std::int64_t id =
          slot < args.slots() ? args.ids.integer(slot / args.top_k, slot % args.top_k) : -1;
      experts_[i] = id >= 0 && id < args.experts ? static_cast<int>(id) : -1;
    }
  }

  // An expert's slots are cut into batches in order. It is empty unless `slot` is the first of one.
  __device__ ExpertBatch batch_starting_at(int slot) const {
    const int expert = __shfl_sync(kAllLanes, slot < kWarp ? experts_[0] : experts_[1], slot % kWarp);
    const std::uint64_t same = std::uint64_t{__ballot_sync(kAllLanes, experts_[1] == expert)} << kWarp |
                               __ballot_sync(kAllLanes, experts_[0] == expert);
    std::uint64_t later = same >> slot;
    if (expert < 0 || (__popcll(same) - __popcll(later)) % max_size_ != 0) return {};
    const int size = min(__popcll(later), max_size_);
    for (int skipped = 0; skipped < min(lane_index(), size - 1); ++skipped) later &= later - 1;
    return {expert, size, slot + __ffsll(static_cast<long long>(later)) - 1};
  }

 private:
  int max_size_;
  int experts_[2];
};

// 8 weight rows from `column`. Past the last of `n`, they repeat the last 8.
__device__ WeightRows rows_of(const Projection& of, int expert, int column, int n) {
  return {of.first.row(min(column, n - 8)).data + expert * of.expert_step, of.first.row_step};
}

__device__ float bias_of(const Projection& of, int expert, int column, int n) {
  return of.bias ? of.bias.real(expert, min(column, n - 8) + lane_index() / 4) : 0.0F;
}

// The part of a slot's weight that the experts apply. As in moe's other path, only float16 has one.
template <DType kType>
__device__ float weight_in_experts(const FewTokensArgs& args, int slot) {
  return kType == DType::kFloat16 ? args.weights.real(slot / args.top_k, slot % args.top_k) : 1.0F;
}

TY_HD int first_columns(const FewTokensArgs& args) { return args.activation.gated() ? 8 : 16; }
TY_HD int first_tiles(const FewTokensArgs& args) { return ceil_div(args.inner, first_columns(args)); }

template <DType kType>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    few_tokens_up(const __grid_constant__ FewTokensArgs args) {
  await_previous_kernel();
  let_next_kernel_start();
  const int tile = static_cast<int>(blockIdx.x * (blockDim.x / kWarp)) + warp_index();
  if (tile >= args.slots() * first_tiles(args)) return;
  const ExpertBatch batch = Slots(args).batch_starting_at(tile / first_tiles(args));
  if (batch.size == 0) return;
  const bool gated = args.activation.gated();
  const int low = tile % first_tiles(args) * first_columns(args);
  const int high = gated ? low : low + 8;
  const WarpGemm gemm(args.tokens, args.hidden, rows_of(args.gate, batch.expert, low, args.inner),
                      rows_of(args.up, batch.expert, high, args.inner),
                      args.x.row(batch.slot / args.top_k).data, batch.size);
  gemm.begin();
  const float biases[2] = {bias_of(args.gate, batch.expert, low, args.inner),
                           bias_of(args.up, batch.expert, high, args.inner)};
  float acc[4] = {};
  gemm.finish<kType>(acc);

#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const int slot = batch.slot_of(j);
    const Row to = args.intermediate.row(slot).from(lane_index() / 4);
    const float weight = early_factor(weight_in_experts<kType>(args, slot));
    const auto store = [&](int column, float value) {
      if (ExpertBatch::position(j) < batch.size && column < args.inner)
        to.at<std::uint16_t>(column) = static_cast<std::uint16_t>(pack<kType>(value * weight, 0.0F));
    };
    const float first = acc[j] + biases[0];
    const float second = acc[j + 2] + biases[1];
    if (gated) {
      with_activation<true>(args.activation, [&](auto activate) { store(low, activate(first, second)); });
    } else {
      with_activation<false>(args.activation, [&](auto activate) {
        store(low, activate(first, 0.0F));
        store(high, activate(second, 0.0F));
      });
    }
  }
}

// Each slot's result in the block's columns, rounded as `experts` would store it.
using Results = float[kFewSlots][WarpGemm::kWeights];

template <DType kType>
__device__ void multiply_down(const FewTokensArgs& args, const ExpertBatch& batch, int column,
                              Results& results) {
  const WarpGemm gemm(args.tokens, args.inner, rows_of(args.down, batch.expert, column, args.hidden),
                      rows_of(args.down, batch.expert, column + 8, args.hidden),
                      args.intermediate.row(batch.slot).data, batch.size);
  gemm.begin();
  const float biases[2] = {bias_of(args.down, batch.expert, column, args.hidden),
                           bias_of(args.down, batch.expert, column + 8, args.hidden)};
  await_previous_kernel();
  float acc[4] = {};
  gemm.finish<kType>(acc);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const int slot = batch.slot_of(j);
    float* to = results[slot] + lane_index() / 4;
    const float weight = weight_in_experts<kType>(args, slot);
    const auto finish = [&](float sum, float bias) {
      return fmaf(early_factor(weight), bias, sum) * late_factor(weight);
    };
    const float2 rounded =
        unpack<kType>(pack<kType>(finish(acc[j], biases[0]), finish(acc[j + 2], biases[1])));
    if (ExpertBatch::position(j) >= batch.size) continue;
    to[0] = rounded.x;
    to[8] = rounded.y;
  }
}

template <DType kType>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    few_tokens_down(const __grid_constant__ FewTokensArgs args) {
  __shared__ Results results;
  __shared__ float weights[kFewSlots];
  const int first_column = static_cast<int>(blockIdx.x) * WarpGemm::kWeights;
  const int threads = static_cast<int>(blockDim.x);
  // The first kernel has waited for the ids and the weights already.
  const Slots slots(args);
  for (int slot = static_cast<int>(threadIdx.x); slot < args.slots(); slot += threads) {
    const std::int64_t id = args.ids.integer(slot / args.top_k, slot % args.top_k);
    const float weight =
        kType == DType::kFloat16 ? 1.0F : args.weights.real(slot / args.top_k, slot % args.top_k);
    weights[slot] = id < 0 ? 0.0F : weight;
    if (id >= 0 && id < args.experts) continue;
    if (id >= 0 && blockIdx.x == 0) args.errors->note_bad_id(id, args.experts);
    for (float& result : results[slot]) result = id < 0 ? 0.0F : quiet_nan();
  }
  for (int slot = warp_index(); slot < args.slots(); slot += threads / kWarp) {
    if (const ExpertBatch batch = slots.batch_starting_at(slot); batch.size > 0)
      multiply_down<kType>(args, batch, first_column, results);
  }
  await_previous_kernel();
  __syncthreads();

  for (int index = static_cast<int>(threadIdx.x); index < args.tokens * WarpGemm::kWeights;
       index += threads) {
    const int token = index / WarpGemm::kWeights;
    const int column = index % WarpGemm::kWeights;
    if (first_column + column >= args.hidden) continue;
    float sum = 0.0F;
    for (int slot = token * args.top_k; slot < (token + 1) * args.top_k; ++slot)
      sum = fmaf(weights[slot], results[slot][column], sum);
    if (args.bias[0]) {
      const float first = args.bias[0].real(token, first_column + column);
      const float second = args.bias[1] ? args.bias[1].real(token, first_column + column) : 0.0F;
      sum = first + second + unpack<kType>(pack<kType>(sum, 0.0F)).x;
    }
    args.out.row(token).at<std::uint16_t>(first_column + column) =
        static_cast<std::uint16_t>(pack<kType>(sum, 0.0F));
  }
}

// For bfloat16, then float16.
const Kernel<FewTokensArgs> kUp[]{Kernel(few_tokens_up<DType::kBFloat16>),
                                  Kernel(few_tokens_up<DType::kFloat16>)};
const Kernel<FewTokensArgs> kDown[]{Kernel(few_tokens_down<DType::kBFloat16>),
                                    Kernel(few_tokens_down<DType::kFloat16>)};

}  // namespace

void launch_few_tokens(const Queue& queue, const FewTokensArgs& args) {
  const int type = args.x.dtype == DType::kBFloat16 ? 0 : 1;
  const int ring = WarpGemm::ring_bytes(args.tokens);
  const int most = std::min(kMaxWarps, (queue.shared_bytes - static_cast<int>(2 * sizeof(Results))) / ring);
  const int tiles = args.slots() * first_tiles(args);
  // Blocks that fill the SMs evenly leave each of them room for the second kernel.
  const int first = std::min(ceil_div(tiles, queue.sms), most);
  kUp[type].launch(queue, {ceil_div(tiles, first), first * kWarp, first * ring}, args);
  const int second = std::min(args.slots(), most);
  kDown[type].launch(queue, {ceil_div(args.hidden, WarpGemm::kWeights), second * kWarp, second * ring}, args);
}

}  // namespace tokenyard::gpu
