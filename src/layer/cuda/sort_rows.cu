// Each block takes neighbouring tokens. It counts all the slots for itself, and among them those of earlier
// blocks, which tells it where its own rows go. So no block waits for another.
#include <algorithm>
#include <cstdint>

#include "formats/cuda/vec8.cuh"
#include "gemm/common/cuda/async_copy.cuh"
#include "layer/cuda/block_sum.cuh"
#include "layer/cuda/sort_rows.h"

namespace tokenyard::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kVectors = 2;  // That a lane has in flight.
constexpr int kSpan = kVectors * kWarp * 8;

struct Args : SortRowsArgs {
  int block_tokens;
  Divisor spans;  // In a row.
};

__device__ int expert_of(const Args& args, int slot) {
  const std::int64_t id = args.ids.integer(slot / args.top_k, slot % args.top_k);
  return id >= 0 && id < args.experts ? static_cast<int>(id) : -1;
}

// Leaves, for each expert, the row of this block's first slot.
__device__ void find_first_rows(const Args& args, int first_slot, int* rows) {
  const int thread = static_cast<int>(threadIdx.x);
  for (int expert = thread; expert < args.experts; expert += kThreads) rows[expert] = 0;
  __syncthreads();
  // All of an expert's slots count in the low half, and those of earlier blocks in the high half too.
  const int slots = args.tokens * args.top_k;
#pragma unroll 1
  for (int first = thread; first < slots; first += 8 * kThreads) {
    int experts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) experts[i] = expert_of(args, min(first + i * kThreads, slots - 1));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = first + i * kThreads;
      if (slot < slots && experts[i] >= 0) atomicAdd(&rows[experts[i]], slot < first_slot ? 0x10001 : 1);
    }
  }
  __syncthreads();

  const int share = ceil_div(args.experts, kThreads);
  const int end = min((thread + 1) * share, args.experts);
  int own = 0;
  for (int expert = thread * share; expert < end; ++expert) own += rows[expert] & 0xffff;
  int start = block_sum(own).before;
  for (int expert = thread * share; expert < end; ++expert) {
    const int count = rows[expert] & 0xffff;
    if (blockIdx.x == 0) {
      args.starts[expert] = start;
      args.counts[expert] = count;
    }
    rows[expert] = start + (rows[expert] >> 16);
    start += count;
  }
  __syncthreads();
}

__device__ uint4 fetch(const Args& args, int token, int column) {
  return column < args.hidden ? *reinterpret_cast<const uint4*>(args.x.row(token).data + 2 * column)
                              : uint4{};
}

template <DType kType>
__device__ std::uint32_t amax_of_token(const Args& args, int token) {
  std::uint32_t amax = 0;
#pragma unroll 4
  for (int column = lane_index() * 8; column < args.hidden; column += kWarp * 8) {
    Vec8 values;
    unpack_vec8<kType>(fetch(args, token, column), values);
    amax = max(amax, amax_of(values));
  }
  return __reduce_max_sync(kAllLanes, amax);
}

// A warp copies one span of a token to the rows at its slots' `positions`.
template <DType kType>
__device__ void copy_span(const Args& args, int token, int first, const int* positions,
                          std::uint32_t row_amax) {
  uint4 fetched[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) fetched[i] = fetch(args, token, first + (i * kWarp + lane_index()) * 8);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const int column = first + (i * kWarp + lane_index()) * 8;
    const auto to_rows = [&](auto store) {
#pragma unroll 4
      for (int slot = 0; slot < args.top_k; ++slot) {
        if (const int row = positions[slot]; row >= 0 && column < args.hidden) store(row);
      }
    };
    if (args.format == Format::kPlain) {
      to_rows([&](int row) {
        *reinterpret_cast<uint4*>(args.rows.of[kData].row(row).data + 2 * column) = fetched[i];
      });
      continue;
    }
    Vec8 values;
    unpack_vec8<kType>(fetched[i], values);
    constexpr int kBlock = block_width(Format::kFp8);
    const bool by_row = args.format == Format::kFp8Row;
    const BlockScale scale =
        block_scale(Format::kFp8, by_row ? row_amax : max_across(amax_of(values), kBlock / 8), false, 1.0F);
    divide(values, scale.divisor);
    const uint2 codes = encode_e4m3(values);
    const bool starts_block = (by_row ? column : column % kBlock) == 0;
    to_rows([&](int row) {
      *reinterpret_cast<uint2*>(args.rows.of[kData].row(row).data + column) = codes;
      if (starts_block) args.rows.of[kScales].row(row).at<std::uint32_t>(column / kBlock) = scale.bits;
    });
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) sort_rows_kernel(const __grid_constant__ Args args) {
  await_previous_kernel();
  let_next_kernel_start();
  auto* next_rows = reinterpret_cast<int*>(shared_memory());
  int* positions = next_rows + args.experts;
  auto* amaxes = reinterpret_cast<std::uint32_t*>(positions + args.block_tokens * args.top_k);
  const int thread = static_cast<int>(threadIdx.x);
  const int first_token = static_cast<int>(blockIdx.x) * args.block_tokens;
  const int tokens = min(args.block_tokens, args.tokens - first_token);
  const int first_slot = first_token * args.top_k;

  // The first spans arrive while the slots are counted.
  if (const int span = thread / 8; span < tokens * args.spans) {
    if (const int column = span % args.spans * kSpan + thread % 8 * 64; column < args.hidden)
      prefetch_to_l2(args.x.row(first_token + span / args.spans).data + 2 * column);
  }
  find_first_rows(args, first_slot, next_rows);
  for (int own = thread; own < tokens * args.top_k; own += kThreads) {
    const int slot = first_slot + own;
    const int expert = expert_of(args, slot);
    const int row = expert < 0 ? -1 : atomicAdd(&next_rows[expert], 1);
    args.positions[slot] = positions[own] = row;
    if (row >= 0 && args.row_weights != nullptr)
      args.row_weights[row] = args.topk_weights.real(slot / args.top_k, slot % args.top_k);
  }
  if (args.format == Format::kFp8Row) {
    for (int token = warp_index(); token < tokens; token += kThreads / kWarp) {
      const std::uint32_t amax = amax_of_token<kType>(args, first_token + token);
      if (lane_index() == 0) amaxes[token] = amax;
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int span = warp_index(); span < tokens * args.spans; span += kThreads / kWarp) {
    const int token = span / args.spans;
    copy_span<kType>(args, first_token + token, span % args.spans * kSpan, positions + token * args.top_k,
                     args.format == Format::kFp8Row ? amaxes[token] : 0);
  }
}

const Kernel<Args> kBFloat16Sort(sort_rows_kernel<DType::kBFloat16>);
const Kernel<Args> kFloat16Sort(sort_rows_kernel<DType::kFloat16>);

}  // namespace

void sort_rows(const Queue& queue, const SortRowsArgs& args) {
  const int block_tokens = std::min(ceil_div(args.tokens, queue.sms), std::max(kThreads / args.top_k, 1));
  const int shared_bytes = 4 * (args.experts + block_tokens * (args.top_k + 1));
  const auto& kernel = args.x.dtype == DType::kBFloat16 ? kBFloat16Sort : kFloat16Sort;
  kernel.launch(queue, {ceil_div(args.tokens, block_tokens), kThreads, shared_bytes},
                {args, block_tokens, ceil_div(args.hidden, kSpan)});
}

}  // namespace tokenyard::gpu
