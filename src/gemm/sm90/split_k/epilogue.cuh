// What becomes of a tile's sums. Each consumer leaves its own in shared memory, and goes on. More warps
// add them in order, apply the bias and the activation, and store each row in its
// place.
#pragma once

#include "gemm/common/activate.h"
#include "gemm/sm90/split_k/mainloop.cuh"

namespace tokenyard::sm90::split_k {

// Tiles take turns in two buffers. Each has a barrier that says that it is full, and one that it has been
// read.
template <int kRows>
class TileSums {
 public:
  __device__ explicit TileSums(const Args& args) : args_(args) {}

  // For the consumers.
  __device__ __forceinline__ void store(int consumer, int half, const Acc<kRows>& sums) {
    if (half == 0 && tiles_ >= 2) gpu::sync_threads(kFirstRead + buffer_of(tiles_), kBoth);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (const int row = row_of(i); is_wide(kRows) || row < args_.batch_rows)
        at(consumer, row, half * kPanelRows + own_row() + half_of(i) * 8) = sums[i];
    }
    __syncwarp();
    if (half + 1 == args_.halves) gpu::arrive_threads(kFirstFull + buffer_of(tiles_++), kBoth);
  }

  // These three are for the epilogue.
  __device__ void await() const { gpu::sync_threads(kFirstFull + buffer_of(tiles_), kBoth); }
  __device__ void release() { gpu::arrive_threads(kFirstRead + buffer_of(tiles_++), kBoth); }
  __device__ float total(int row, int weight_row) const {
    float sum = 0.0F;
    for (int consumer = 0; consumer < kConsumers; ++consumer) sum += at(consumer, row, weight_row);
    return sum;
  }

 private:
  static constexpr int kFirstFull = 2;
  static constexpr int kFirstRead = 4;
  static constexpr int kBoth = kConsumerThreads + epilogue_threads(kRows);

  __device__ static int buffer_of(unsigned tile) { return static_cast<int>(tile % 2); }

  __device__ float& at(int consumer, int row, int weight_row) const {
    const int line = (buffer_of(tiles_) * kConsumers + consumer) * batch_rows<kRows>(args_) + row;
    return gpu::in_shared<float>(in_block(args_.layout.sums) + (line * kSumPitch + weight_row) * 4);
  }

  const Args& args_;
  unsigned tiles_ = 0;
};

// Of Batch::own_row.
__device__ inline float own_weight(const Args& args, const Batch& batch) {
  const Matrix& weights = args.epilogue.row_weights;
  return weights ? weights.real(batch.own_row / args.top_k, batch.own_row % args.top_k) : 1.0F;
}

// In a narrow kernel, a thread takes one column of each row in turn. In a wide one it takes four, of every
// eighth row, so that an expert with many rows does not hold its block back.
template <int kRows>
__device__ __forceinline__ void finish_tile(const Args& args, const Batch& batch, float own_weight, int tile,
                                            float result_scale, TileSums<kRows>& sums) {
  constexpr int kColumns = is_wide(kRows) ? 4 : 1;
  constexpr int kRowThreads = kPanelRows / kColumns;
  const gpu::EpilogueArgs& epilogue = args.epilogue;
  const int thread = static_cast<int>(threadIdx.x) - kConsumerThreads;
  // A narrow kernel's row -1 runs while the sums are on their way, and stores nothing. It brings this code
  // into the cache.
  const int first_of_warp = is_wide(kRows) ? thread / gpu::kWarp * (gpu::kWarp / kRowThreads) : -1;
  if (first_of_warp >= batch.size) {
    sums.await();
    return sums.release();
  }

  const bool interleaved = args.panels.interleaved;
  const int columns = interleaved ? kPanelRows / 2 : kPanelRows;
  const int stored = min(columns, epilogue.n - tile * columns);
  const auto own = [&](int i) { return thread % kRowThreads + i * kRowThreads; };
  const auto column = [&](int i) { return tile * columns + min(own(i), stored - 1); };
  float scales[2][kColumns];  // These are of the gate and of up.
  float biases[2][kColumns] = {};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    for (float& scale : scales[part]) scale = result_scale;
    if (args.views[part].planes.of[kOuter]) {
      for (int i = 0; i < kColumns; ++i) scales[part][i] *= args.views[part].outer(batch.expert, column(i));
    }
    if (epilogue.bias[part]) {
      for (int i = 0; i < kColumns; ++i) biases[part][i] = epilogue.bias[part].real(batch.expert, column(i));
    }
  }
  if (is_wide(kRows)) sums.await();
#pragma unroll 1
  for (int first = first_of_warp; first < batch.size; first += epilogue_threads(kRows) / kRowThreads) {
    if (!is_wide(kRows) && first == 0) sums.await();
    const int row = first + gpu::lane_index() / kRowThreads;
    const Row out = epilogue.out.row(batch.row(row)).from(tile * columns);
    const float weight = __shfl_sync(kAllLanes, own_weight, row);
    const float early = epilogue.early_part<DType::kFloat16>(weight);
    const float late = epilogue.weighs_late<DType::kFloat16>() ? gpu::late_factor(weight) : 1.0F;
    float values[2][kColumns] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (row < 0 || (part == 1 && !epilogue.gated)) continue;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const float sum = sums.total(row, interleaved ? 2 * own(i) + part : part * kPanelRows + own(i));
        values[part][i] =
            fmaf(sum, scales[part][i], (epilogue.weigh_bias_only ? early : 1.0F) * biases[part][i]);
      }
    }
    const auto apply = [&](auto activate) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) values[0][i] = activate(values[0][i], values[1][i]);
    };
    if (epilogue.gated) {
      with_activation<true>(epilogue.activation, apply);
    } else if (epilogue.activated) {
      with_activation<false>(epilogue.activation, apply);
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const float value = values[0][i] * (epilogue.weigh_bias_only ? late : early);
      const std::uint32_t bits = epilogue.out.dtype == DType::kFloat16
                                     ? gpu::pack<DType::kFloat16>(value, 0.0F)
                                     : gpu::pack<DType::kBFloat16>(value, 0.0F);
      if (row >= 0 && row < batch.size && own(i) < stored)
        out.at<std::uint16_t>(own(i)) = static_cast<std::uint16_t>(bits);
    }
    __syncwarp();
  }
  sums.release();
}

}  // namespace tokenyard::sm90::split_k
