// What a warp of any dispatch kernel does with one token or row.
#pragma once

#include <cstdint>

#include "exchange/cuda/row_copier.cuh"
#include "exchange/protocol/dispatch_plan.h"

namespace tokenyard::gpu {

// To a row that is laid out as in the outbox.
__device__ inline void copy_scales(const DispatchCall& call, int token, std::byte* row) {
#pragma unroll 1
  for (int plane = kScales; plane < kPlanes; ++plane) {
    const Row to{row + outbox_offset(call.shape, plane), size_of(call.shape.dtype[plane])};
    copy_entries(call.x.of[plane].row(token), call.shape.count[plane], static_cast<int>(to.step),
                 [&](auto store) { store(to); });
  }
}

__device__ inline void send_scales(const DispatchCall& call, int token) {
  copy_scales(call, token, call.at.own_box().outbox(token));
}

// How a receiver moves a row's scales. Those that are bytes go four at a time where they can.
struct ScalePlan {
  int size;
  int count;

  explicit ScalePlan(const DispatchCall& call) {
    const Matrix& to = call.rows.of[kScales];
    const int bytes = call.shape.bytes(kScales);
    const bool words = to.column_step == 1 && to.row_step % 4 == 0 && bytes % 4 == 0;
    size = words ? 4 : size_of(call.shape.dtype[kScales]);
    count = bytes / size;
  }
};

// In place of a received token's index, if another warp records it.
inline constexpr int kNotRecorded = -1;

// Records the token, with its place, as number `index` of a new route, and counts its bytes.
__device__ inline void record_recv_token(const DispatchCall& call, RecvToken recv, std::int64_t index,
                                         int first_slot) {
  recv.place = call.at.shape().place(call.at.rank, first_slot);
  if (call.plan && lane_index() == 0) call.route.recv_tokens()[index] = recv;
  if (lane_index() == 0) call.at.count(kBytesRead, recv.source, call.wire_bytes);
}

// Finds and records the rows of a received token. `read(slot)` gives a RecvSlot. `first_rows()` gives its
// source's first row in each group, and runs once the token's slots have been read.
template <class Read, class FirstRows>
__device__ LaneRows find_rows(const DispatchCall& call, const RecvToken& recv, std::int64_t index, Read read,
                              FirstRows first_rows) {
  const Shape& shape = call.at.shape();
  RecvSlot slots[kSlotsPerLane];
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    if (i * kWarp + lane_index() < shape.top_k) slots[i] = read(i * kWarp + lane_index());
  }
  const std::int32_t* firsts = first_rows();
  LaneRows rows;
  int first_slot = kMaxTopK;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = i * kWarp + lane_index();
    rows.index[i] = slot < shape.top_k ? receive_slot(call, recv, slot, slots[i], firsts) : kElsewhere;
    if (rows.index[i] != kElsewhere) first_slot = min(first_slot, slot);
  }
  if (index != kNotRecorded) record_recv_token(call, recv, index, __reduce_min_sync(kAllLanes, first_slot));
  return rows;
}

// The same, with the slots in the source's window. A `small` call is one whose time goes on round trips.
template <class FirstRows>
__device__ LaneRows find_rows_in_window(const DispatchCall& call, const RecvToken& recv, std::int64_t index,
                                        bool small, FirstRows first_rows) {
  const auto read = [&](int slot) { return read_slot(call, call.at.box_of(recv.source), recv, slot, small); };
  return find_rows(call, recv, index, read, first_rows);
}

// The same for a call with `by_token`, which also writes the slots' experts and weights.
__device__ inline LaneRows find_token_row(const DispatchCall& call, const RecvToken& recv,
                                          std::int64_t index) {
  const int top_k = call.at.shape().top_k;
  const int new_row = call.plan ? row_of_token(call, recv) : kElsewhere;
  TokenSlot slots[kSlotsPerLane];
  int first_slot = kMaxTopK;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = i * kWarp + lane_index();
    if (slot < top_k) slots[i] = TokenSlot(call, recv, slot);
    if (slots[i].group >= 0) first_slot = min(first_slot, slot);
  }
  first_slot = __reduce_min_sync(kAllLanes, first_slot);
  LaneRows rows;
#pragma unroll
  for (int i = 0; i < kSlotsPerLane; ++i) {
    const int slot = i * kWarp + lane_index();
    rows.index[i] = slot == first_slot ? new_row : slots[i].row;
    if (call.plan && slot < top_k) call.route.rows(recv.source, recv.token)[slot] = rows.index[i];
  }
  for_each_row(rows, [&](int row) {
#pragma unroll
    for (int i = 0; i < kSlotsPerLane; ++i) {
      if (i * kWarp + lane_index() < top_k) slots[i].describe(call.outputs, row, i * kWarp + lane_index());
    }
  });
  record_recv_token(call, recv, index, first_slot);
  return rows;
}

// Reads a token once, and fans it out to the rows that `find()` gives. That runs once, while the token and
// its first scales are on their way. Only kAnyLayout has the code for a call that has_other_layout().
template <bool kAnyLayout, class Find>
__device__ void pull_token(const DispatchCall& call, const ScalePlan& scales, RowCopier& copier,
                           const RecvToken& recv, Find find) {
  const Matrix& data = call.rows.of[kData];
  copier.copy(call.source_row(recv, kData), data.data, data.row_step, [&] {
    if (scales.count == 0) return find();
    LaneRows rows{};
    bool found = false;
    const auto find_once = [&] {
      if (!found) rows = find();
      found = true;
    };
    if (kAnyLayout && call.outputs.exponents) {
      const Row from = call.source_row(recv, kScales);
      copy_batches<4>(
          scales.count, [&](int block) { return from.at<std::uint32_t>(block); },
          [](Row to, int block, std::uint32_t bits) { store_exponent(to, block, bits); },
          [&](auto store) {
            find_once();
            for_each_row(rows, [&](int row) { store(exponents_of(call, row)); });
          });
      return rows;
    }
    int plane = kScales;
#pragma unroll 1
    do {
      const int size = plane == kScales ? scales.size : 4;
      const Matrix& to = call.rows.of[plane];
      copy_entries({call.source_row(recv, plane).data, size}, plane == kScales ? scales.count : 1, size,
                   [&](auto store) {
                     find_once();
                     for_each_row(rows, [&](int row) {
                       store({to.row(row).data, max(to.column_step, std::int64_t{size})});
                     });
                   });
      ++plane;
    } while (plane < kPlanes && call.shape.count[plane] != 0);
    return rows;
  });
}

// Bytes of 0xff make a NaN of every float, of any width.
__device__ inline void fill_rows(const DispatchCall& call, std::int64_t first, int end, int stride,
                                 std::uint8_t byte) {
  const auto fill = [byte](Row row, int count, int size) {
    for (int i = lane_index(); i < count; i += kWarp) store_entry(row, i, size, byte * 0x01010101U);
  };
  for (std::int64_t row = first; row < end; row += stride) {
    for (int plane = 0; plane < kPlanes && call.rows.of[plane]; ++plane)
      fill(call.rows.of[plane].row(row), call.shape.count[plane], size_of(call.shape.dtype[plane]));
    if (call.row_weights) fill(call.row_weights.row(row), 1, 4);
  }
}

// Blocks share out the groups, and a block's warps the rows of a gap.
__device__ inline void clear_gaps(const DispatchCall& call, const RouteView& route, int warp, int warps) {
  if (route.header().align == 1) return;
  for (int group = static_cast<int>(blockIdx.x); group < call.at.groups();
       group += static_cast<int>(gridDim.x)) {
    const Gap gap = gap_after(route, group, call.capacity);
    fill_rows(call, std::int64_t{gap.begin} + warp, gap.end, warps, 0);
  }
}

}  // namespace tokenyard::gpu
