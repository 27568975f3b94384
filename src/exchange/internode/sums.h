// A rank's steps in a combine for the rows that it holds, and the one way in which tasks add rows up.
#pragma once

#include <cstdint>

#include "exchange/internode/job.h"
#include "exchange/protocol/returns.h"

namespace tokenyard::internode {

// One row: `scale` times a float32 sum of rows, in the order of their bits.
struct Sum {
  std::byte* to = nullptr;
  bool to_travels = true;  // If so it is in the combine's format, and otherwise in the type of y.
  std::uint64_t terms = 1;

  // The terms are rows in the combine's format, `step` bytes apart. Or they are the rows of y that `rows`
  // lists, with their weights.
  std::byte* from = nullptr;
  std::int64_t step = 0;
  const std::int32_t* rows = nullptr;

  float scale = 1.0F;

  TY_HD Term term(const CombineCall& call, int bit) const {
    return rows != nullptr ? call.result_term(rows[bit]) : Term{{from + bit * step, size_of(call.y.dtype)}};
  }
};

// A relay keeps nothing of a route. So with its sums, each rank tells the relay windows which slots they are
// for. The relay clears those marks as it reads them.
TY_HD void mark_held_slots(const Job& job, int lane, int lanes) {
  const int top_k = job.at.shape().top_k;
  for (std::int64_t index = lane; index < job.route.header().recv_tokens; index += lanes) {
    const RecvToken recv = job.route.recv_tokens()[index];
    if (!job.is_remote(recv.source)) continue;
    std::uint64_t slots = 0;
    for (int slot = 0; slot < top_k; ++slot)
      slots |= std::uint64_t{job.route.rows(recv.source, recv.token)[slot] != kElsewhere} << slot;
    job.returns.masks(job.at.box_of(recv.source), recv.token)[recv.place] = slots;
  }
}

// Whether `send_sums` can take the place of the host's own send.
inline bool sends_as_task(const CombineCall& call) {
  const bool copies_bias = call.given_bias[0] || call.given_bias[1];
  return !copies_bias && call.y.aligned() && call.at.shape().hidden % 8 == 0;
}

template <class Rows>
TY_HD void send_sums(Rows& rows, const Job& job) {
  const CombineCall& call = job.combine;
  if (call.at.stopped()) return;
  const Shape& shape = call.at.shape();
  rows.for_each(0, call.route.header().recv_tokens, [&](int index) {
    const RecvToken recv = call.route.recv_tokens()[index];
    if (!call.sends_to(recv.source)) return;
    const std::int32_t* of_slots = call.route.rows(recv.source, recv.token);
    std::uint64_t here = 0, kept = 0, poisoned = 0;
    for (int slot = 0; slot < shape.top_k; ++slot) {
      here |= std::uint64_t{of_slots[slot] != kElsewhere} << slot;
      kept |= std::uint64_t{of_slots[slot] >= 0} << slot;
      poisoned |= std::uint64_t{call.poisons(of_slots[slot])} << slot;
    }
    if (poisoned != 0 && rows.leads()) call.send_overflow(recv.source);
    for_each_slot(shape.invariant ? here : 1, [&](int slot) {
      const std::uint64_t taken = shape.invariant ? std::uint64_t{1} << slot : here;
      if (rows.leads()) call.at.count(kBytesWritten, recv.source, call.wire_bytes);
      rows.sum({.to = call.inbox_row(recv.source, recv.token, shape.invariant ? slot : recv.place).data,
                .to_travels = !call.own_share(recv.source),
                .terms = taken & kept,
                .rows = of_slots,
                .scale = (taken & poisoned) != 0 ? quiet_nan() : 1.0F});
    });
  });
}

}  // namespace tokenyard::internode
