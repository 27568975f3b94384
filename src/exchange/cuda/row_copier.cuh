// A warp reads a row once, and writes it to any number of places.
//
// With TMA the row passes through the warp's stage of shared memory. A block has as many warps as it has room
// for stages, so its warps together are a deep pipeline. Without TMA it passes through registers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "exchange/cuda/bulk.cuh"
#include "formats/scaling.h"

namespace tokenyard::gpu {

struct CopyPlan {
  static constexpr int kMaxStageBytes = 16 * 1024;  // Wider rows go in equal pieces.

  int row_bytes;
  int entry_bytes;      // What a lane moves at a time without TMA: 16 bytes, or else one element.
  int stage_bytes = 0;  // 0 without TMA.
  int warps;
  L2Policy loads = L2Policy::kEvictNormal, stores = L2Policy::kEvictNormal;

  CopyPlan(const RowShape& shape, bool aligned, bool tma, int most_warps, int shared_bytes)
      : row_bytes(shape.bytes(kData)),
        entry_bytes(aligned && row_bytes % 16 == 0 ? 16 : size_of(shape.dtype[kData])),
        warps(most_warps) {
    const int stage = round_up(ceil_div(row_bytes, ceil_div(row_bytes, kMaxStageBytes)), 128);
    if (!tma || entry_bytes != 16 || shared_bytes < stage + 8) return;
    stage_bytes = stage;
    warps = std::min(warps, shared_bytes / (stage_bytes + 8));
  }

  TY_HD int shared_bytes() const { return warps * (stage_bytes + 8); }
};

// The rows that a lane wants written. Negative ones are skipped.
struct LaneRows {
  int index[kSlotsPerLane];
};

// The whole warp calls body(row) for each lane's rows.
template <class Body>
__device__ void for_each_row(const LaneRows& rows, Body body) {
#pragma unroll
  for (const int row : rows.index) {
    for (unsigned lanes = __ballot_sync(kAllLanes, row >= 0); lanes != 0; lanes &= lanes - 1) {
      body(__shfl_sync(kAllLanes, row, lowest_bit(lanes)));
    }
  }
}

// Entries of 1, 2 or 4 bytes.
__device__ inline std::uint32_t load_entry(Row row, int index, int size) {
  if (size == 4) return row.at<std::uint32_t>(index);
  return size == 2 ? row.at<std::uint16_t>(index) : row.at<std::uint8_t>(index);
}

__device__ inline void store_entry(Row row, int index, int size, std::uint32_t bits) {
  if (size == 4) {
    row.at<std::uint32_t>(index) = bits;
  } else if (size == 2) {
    row.at<std::uint16_t>(index) = static_cast<std::uint16_t>(bits);
  } else {
    row.at<std::uint8_t>(index) = static_cast<std::uint8_t>(bits);
  }
}

// Copies `count` entries in batches whose loads are all in flight together, the last batch included. For each
// batch, `targets(store)` calls store(row) for every row to write.
template <int kInFlight, class Load, class Store, class Targets>
__device__ void copy_batches(int count, Load load, Store store, Targets targets) {
  for (int first = lane_index(); first - lane_index() < count; first += kInFlight * kWarp) {
    decltype(load(0)) held[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarp < count) held[i] = load(first + i * kWarp);
    }
    targets([&](Row to) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kWarp < count) store(to, first + i * kWarp, held[i]);
      }
    });
  }
}

template <class Targets>
__device__ void copy_entries(Row from, int count, int size, Targets targets) {
  copy_batches<4>(
      count, [&](int i) { return load_entry(from, i, size); },
      [&](Row to, int i, std::uint32_t bits) { store_entry(to, i, size, bits); }, targets);
}

class RowCopier {
 public:
  __device__ RowCopier(const CopyPlan& plan, int warp)
      : plan_(plan),
        stage_(shared_memory() + warp * plan.stage_bytes),
        barrier_(reinterpret_cast<std::uint64_t*>(shared_memory() + plan.warps * plan.stage_bytes) + warp) {
    if (lane_index() == 0) init_barrier(barrier_);
    __syncwarp();
  }

  // Copies `from` to dense rows of `to`. `find_rows()` gives LaneRows, and runs while a TMA load is in
  // flight. Lane 0 issues the TMA stores, and must wait for them before the kernel ends.
  template <class FindRows>
  __device__ void copy(Row from, std::byte* to, std::int64_t row_step, FindRows find_rows) {
    if (plan_.stage_bytes > 0) load_piece(from, 0);
    const LaneRows rows = find_rows();
    if (plan_.stage_bytes == 0) return copy_through_registers(from, to, row_step, rows);
    for (int offset = 0; offset < plan_.row_bytes; offset += plan_.stage_bytes) {
      if (offset > 0) load_piece(from, offset);
      await_load(barrier_, parity_);
      parity_ ^= 1;
      for_each_row(rows, [&](int row) {
        if (lane_index() == 0)
          bulk_store(to + row * row_step + offset, stage_, piece_bytes(offset), plan_.stores);
      });
    }
  }

 private:
  __device__ int piece_bytes(int offset) const { return min(plan_.stage_bytes, plan_.row_bytes - offset); }

  __device__ void load_piece(Row from, int offset) const {
    if (lane_index() == 0) {
      await_stores_read();
      bulk_load(stage_, from.data + offset, piece_bytes(offset), barrier_, plan_.loads);
    }
    __syncwarp();
  }

  __device__ void copy_through_registers(Row from, std::byte* to, std::int64_t row_step,
                                         const LaneRows& rows) const {
    const int size = plan_.entry_bytes;
    const auto targets = [&](auto store) {
      for_each_row(rows, [&](int row) { store({to + row * row_step, size}); });
    };
    if (size != 16) return copy_entries(from, plan_.row_bytes / size, size, targets);
    copy_batches<4>(
        plan_.row_bytes / 16, [&](int i) { return reinterpret_cast<const uint4*>(from.data)[i]; },
        [](Row row, int i, uint4 bits) { reinterpret_cast<uint4*>(row.data)[i] = bits; }, targets);
  }

  const CopyPlan& plan_;
  std::byte* stage_;
  std::uint64_t* barrier_;
  std::uint32_t parity_ = 0;
};

}  // namespace tokenyard::gpu
