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
  bool dense_ids;
};

__device__ int expert_of(const Args& args, int slot) {
  const std::int64_t id =
      args.dense_ids ? args.ids.integer(0, slot) : args.ids.integer(slot / args.top_k, slot % args.top_k);
  return id >= 0 && id < args.experts ? static_cast<int>(id) : -1;
}

// Leaves, for each expert, the row of this block's first slot. `rows` has room for twice as many.
__device__ void find_first_rows(const Args& args, int first_slot, int* rows) {
  const int thread = static_cast<int>(threadIdx.x);
  int* later = rows + args.experts;  // `rows` counts the slots of earlier blocks, and this the rest.
  for (int expert = thread; expert < 2 * args.experts; expert += kThreads) rows[expert] = 0;
  __syncthreads();
  const int slots = args.tokens * args.top_k;
#pragma unroll 1
  for (int first = thread; first < slots; first += 8 * kThreads) {
    int experts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) experts[i] = expert_of(args, min(first + i * kThreads, slots - 1));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int slot = first + i * kThreads;
      if (slot < slots && experts[i] >= 0) atomicAdd((slot < first_slot ? rows : later) + experts[i], 1);
    }
  }
  __syncthreads();

  const int share = ceil_div(args.experts, kThreads);
  const int end = min((thread + 1) * share, args.experts);
  int own = 0;
#pragma unroll 1
  for (int expert = thread * share; expert < end; ++expert) own += rows[expert] + later[expert];
  int start = block_sum(own).before;
#pragma unroll 1
  for (int expert = thread * share; expert < end; ++expert) {
    const int count = rows[expert] + later[expert];
    if (blockIdx.x == 0) {
      args.starts[expert] = start;
      args.counts[expert] = count;
    }
    rows[expert] += start;
    start += count;
  }
  __syncthreads();
}

__device__ uint4 fetch(const Args& args, int token, int column) {
  return column < args.hidden ? *reinterpret_cast<const uint4*>(args.x.row(token).data + 2 * column)
                              : uint4{};
}

// Of the columns from `first` to `end`.
template <DType kType>
__device__ std::uint32_t amax_of_columns(const Args& args, int token, int first, int end) {
  std::uint32_t amax = 0;
#pragma unroll 4
  for (int column = first + lane_index() * 8; column < end; column += kWarp * 8) {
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
    const auto store_plain = [&](uint4 packed) {
      to_rows([&](int row) {
        *reinterpret_cast<uint4*>(args.rows.of[kData].row(row).data + 2 * column) = packed;
      });
    };
    if (args.format == Format::kPlain) {
      store_plain(fetched[i]);
      continue;
    }
    Vec8 values;
    unpack_vec8<kType>(fetched[i], values);
    constexpr int kBlock = block_width(Format::kFp8);
    const bool by_row = args.format == Format::kFp8Row;
    const BlockScale scale =
        block_scale(Format::kFp8, by_row ? row_amax : max_across(amax_of(values), kBlock / 8), false, 1.0F);
    if (!args.rows.of[kScales]) {
      round_to_e4m3(values, scale.divisor);
      store_plain(pack_vec8<kType>(values));
      continue;
    }
    divide(values, scale.divisor);
    const uint2 codes = encode_e4m3(values);
    const auto store_codes = [&](int row) {
      *reinterpret_cast<uint2*>(args.rows.of[kData].row(row).data + column) = codes;
    };
    if (args.row_tokens == nullptr) {
      to_rows(store_codes);
    } else if (column < args.hidden) {
      store_codes(token);
    }
    // The lanes of a block share out its slots.
    const int first_of_block = column / kBlock * kBlock;
    if (first_of_block >= (by_row ? 1 : args.hidden)) continue;
#pragma unroll 1
    for (int slot = column % kBlock / 8; slot < args.top_k; slot += kBlock / 8) {
      if (const int row = positions[slot]; row >= 0)
        args.rows.of[kScales].row(row).at<std::uint32_t>(column / kBlock) = scale.bits;
    }
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) sort_rows_kernel(const __grid_constant__ Args args) {
  await_previous_kernel();
  let_next_kernel_start();
  auto* next_rows = reinterpret_cast<int*>(shared_memory());
  int* positions = next_rows + 2 * args.experts;
  auto* amaxes = reinterpret_cast<std::uint32_t*>(positions + args.block_tokens * args.top_k);
  const int thread = static_cast<int>(threadIdx.x);
  const int first_token = static_cast<int>(blockIdx.x) * args.block_tokens;
  const int tokens = min(args.block_tokens, args.tokens - first_token);
  const int first_slot = first_token * args.top_k;

  if (blockIdx.x == 0) {
    for (int i = thread; i < args.zero_count; i += kThreads) args.zeros[i] = 0;
  }
  if (thread < tokens) amaxes[thread] = 0;
  const int spans = args.rows.of[kData] ? tokens * args.spans : 0;
  // The first spans arrive while the slots are counted.
  if (const int span = thread / 8; span < spans) {
    if (const int column = span % args.spans * kSpan + thread % 8 * 64; column < args.hidden)
      prefetch_to_l2(args.x.row(first_token + span / args.spans).data + 2 * column);
  }
  find_first_rows(args, first_slot, next_rows);
  for (int own = thread; own < tokens * args.top_k; own += kThreads) {
    const int slot = first_slot + own;
    const int expert = expert_of(args, slot);
    const int row = expert < 0 ? -1 : atomicAdd(&next_rows[expert], 1);
    args.positions[slot] = positions[own] = row;
    if (row >= 0 && args.row_tokens != nullptr) args.row_tokens[row] = slot / args.top_k;
    if (row >= 0 && args.row_weights != nullptr)
      args.row_weights[row] = args.topk_weights.real(slot / args.top_k, slot % args.top_k);
  }
  // A scale for a whole row needs the row read first. With many tokens, a warp takes one at a time, so that
  // it finds that in the cache again. With few, the warps share each.
  const bool by_row = args.format == Format::kFp8Row;
  const int run = by_row && tokens >= kThreads / kWarp ? int{args.spans} : 1;
  if (by_row && run == 1) {
#pragma unroll 1
    for (int span = warp_index(); span < spans; span += kThreads / kWarp) {
      const int first = span % args.spans * kSpan;
      const std::uint32_t amax =
          amax_of_columns<kType>(args, first_token + span / args.spans, first, first + kSpan);
      if (lane_index() == 0) atomicMax(&amaxes[span / args.spans], amax);
    }
  }
  __syncthreads();
#pragma unroll 1
  for (int first = warp_index() * run; first < spans; first += kThreads / kWarp * run) {
    const int token = first / args.spans;
    const std::uint32_t amax =
        run > 1 ? amax_of_columns<kType>(args, first_token + token, 0, args.hidden) : amaxes[token];
#pragma unroll 1
    for (int span = first; span < first + run; ++span)
      copy_span<kType>(args, first_token + token, span % args.spans * kSpan, positions + token * args.top_k,
                       amax);
  }
}

const Kernel<Args> kBFloat16Sort(sort_rows_kernel<DType::kBFloat16>);
const Kernel<Args> kFloat16Sort(sort_rows_kernel<DType::kFloat16>);

}  // namespace

void sort_rows(const Queue& queue, const SortRowsArgs& args) {
  const int blocks = args.rows.of[kData] ? queue.sms : 1;
  const int block_tokens = std::min(ceil_div(args.tokens, blocks), std::max(kThreads / args.top_k, 1));
  const int shared_bytes = 4 * (2 * args.experts + block_tokens * (args.top_k + 1));
  const auto& kernel = args.x.dtype == DType::kBFloat16 ? kBFloat16Sort : kFloat16Sort;
  kernel.launch(queue, {ceil_div(args.tokens, block_tokens), kThreads, shared_bytes},
                {args, block_tokens, ceil_div(args.hidden, kSpan),
                 args.ids.row_step == args.top_k * args.ids.column_step});
}

}  // namespace tokenyard::gpu
