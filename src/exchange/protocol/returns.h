// Dispatch's backward is a combine that also returns one float for each slot: the gradient of its weight.
// The rank that owns a slot copies it to the slot's source, so nothing is summed and no zeros travel.
// A row may instead have a value for every slot of its token. Then each rank sends its share, and the source
// sums them. Both back ends run this code.
#pragma once

#include <cstdint>

#include "exchange/layout/return_layout.h"
#include "exchange/protocol/call.h"
#include "formats/minifloat.h"

namespace tokenyard {

// A combine that returns values beside its rows. Both of its halves read its inputs.
struct ReturnCall : CombineCall {
  ReturnLayout returns;
  Matrix row_values;   // float32 [capacity], or [capacity, top_k] if `summed`. Zeros if there are none.
  Matrix slot_values;  // float32 [tokens, top_k]
  bool summed = false;

  TY_HD float value_of(int row, int column = 0) const {
    if (poisons(row)) return quiet_nan();
    return row >= 0 && row_values ? row_values.row(row).at<float>(column) : 0.0F;
  }

  // One column, summed over the rows that a token has on this rank.
  TY_HD float share_of(int source, int token, int column) const {
    float sum = 0;
    for (int slot = 0; slot < at.shape().top_k; ++slot)
      sum += value_of(route.rows(source, token)[slot], column);
    return sum;
  }
};

// Before `announce`, with the same peers. A vote lies in the same buffer as its rank's flag: the sender's
// outbox, or the receiver's inbox.
TY_HD void cast_vote(const Endpoint& at, Box box, bool vote, int first, int step) {
  if (at.local() || at.stopped()) return;
  for (int peer = first; peer < at.shape().ranks; peer += step)
    (box == kOutbox ? at.metadata_for(peer) : at.box_of(peer)).votes(box)[at.rank] = vote;
}

// Calls body(index, column) for this lane's entries of [count, top_k].
template <class Body>
TY_HD void for_each_entry(const ReturnCall& call, int count, int lane, int lanes, Body body) {
  const int top_k = call.at.shape().top_k;
  for (std::int64_t entry = lane; entry < std::int64_t{count} * top_k; entry += lanes)
    body(static_cast<int>(entry) / top_k, static_cast<int>(entry) % top_k);
}

TY_HD void send_shares(const ReturnCall& call, int lane, int lanes) {
  for_each_entry(call, call.route.header().recv_tokens, lane, lanes, [&](int index, int column) {
    const RecvToken recv = call.route.recv_tokens()[index];
    if (call.own_share(recv.source)) return;
    call.returns.share(call.at.box_of(recv.source), recv.token, recv.place)[column] =
        call.share_of(recv.source, recv.token, column);
  });
}

TY_HD void receive_shares(const ReturnCall& call, int lane, int lanes) {
  const Endpoint& at = call.at;
  for_each_entry(call, call.tokens, lane, lanes, [&](int token, int column) {
    const ExpectedSums expected =
        at.stopped() ? ExpectedSums{0, -1, true} : call.route.expected_sums()[token];
    const float own = expected.own_place >= 0 ? call.share_of(at.rank, token, column) : 0.0F;
    call.slot_values.row(token).at<float>(column) =
        expected.poisoned ? quiet_nan()
                          : call.returns.add_shares(own, at.own_box(), token, expected.places, column);
  });
}

// Before the combine's own send, whose flag covers these writes too.
TY_HD void send_returns(const ReturnCall& call, int lane, int lanes) {
  if (call.at.stopped()) return;
  if (call.summed) return send_shares(call, lane, lanes);
  const Shape& shape = call.at.shape();
  for (std::int64_t index = lane; index < call.route.header().recv_tokens; index += lanes) {
    const RecvToken recv = call.route.recv_tokens()[index];
    if (call.own_share(recv.source)) continue;
    const WindowView source = call.at.box_of(recv.source);
    std::uint64_t written = 0;
    for (int slot = 0; slot < shape.top_k; ++slot) {
      const int row = call.route.rows(recv.source, recv.token)[slot];
      if (row == kElsewhere) continue;
      call.returns.values(source, recv.token)[slot] = call.value_of(row);
      written |= std::uint64_t{1} << slot;
    }
    if (!shape.invariant) call.returns.masks(source, recv.token)[recv.place] = written;
  }
}

// The slots of one of this rank's tokens whose values are in its window. The others' are stale.
TY_HD std::uint64_t returned_slots(const ReturnCall& call, int token, const ExpectedSums& expected) {
  if (call.at.shape().invariant) return expected.places;
  std::uint64_t slots = 0;
  for (int place = 0; place < call.at.shape().places(); ++place) {
    if ((expected.places >> place & 1U) != 0) slots |= call.returns.masks(call.at.own_box(), token)[place];
  }
  return slots;
}

// Before the combine's own receive, which offers the buffer again.
TY_HD void receive_returns(const ReturnCall& call, int lane, int lanes) {
  if (call.summed) return receive_shares(call, lane, lanes);
  const Endpoint& at = call.at;
  for (std::int64_t index = lane; index < call.tokens; index += lanes) {
    const int token = static_cast<int>(index);
    const ExpectedSums expected =
        at.stopped() ? ExpectedSums{0, -1, true} : call.route.expected_sums()[token];
    const std::uint64_t returned = returned_slots(call, token, expected);
    for (int slot = 0; slot < at.shape().top_k; ++slot) {
      float& value = call.slot_values.row(token).at<float>(slot);
      if (expected.poisoned) {
        value = quiet_nan();
      } else if ((returned >> slot & 1U) != 0) {
        value = call.returns.values(at.own_box(), token)[slot];
      } else {
        value = call.value_of(expected.own_place >= 0 ? call.route.rows(at.rank, token)[slot] : kElsewhere);
      }
    }
  }
}

}  // namespace tokenyard
