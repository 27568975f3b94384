// A dispatch or a combine as the back ends see it: plain data, passed to kernels by value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/device_errors.h"
#include "core/matrix.h"
#include "core/portable.h"
#include "exchange/layout/plan.h"
#include "exchange/protocol/endpoint.h"
#include "exchange/protocol/packet_wait.h"
#include "exchange/protocol/signature.h"
#include "formats/scaling.h"

namespace tokenyard {

struct RecvList {
  const RecvToken* tokens;
  int count;
};

// Across hosts, a large call moves its tokens in several chunks, so that the copies within the host overlap
// the network. By default one chunk has them all.
struct Chunk {
  static constexpr int kOwnHost = -1;  // The index that all tokens of this host's ranks count as.
  static constexpr int kEnd = 0x7fffffff;

  const std::int16_t* remote_host_of = nullptr;  // StagingLayout's table of that name.
  int begin = 0, end = kEnd;                     // Tokens, by their index in their message.
  bool last = true;                              // Only the last chunk raises flags.

  // A wave of a pipelined layer takes entries wave_range[0] up to wave_range[1] of its own list, in place of
  // the route's.
  const RecvToken* wave_tokens = nullptr;
  const std::int32_t* wave_range = nullptr;

  TY_HD RecvList list(const RouteView& route) const {
    if (wave_tokens == nullptr) return {route.recv_tokens(), route.header().recv_tokens};
    return {wave_tokens + wave_range[0], wave_range[1] - wave_range[0]};
  }

  TY_HD bool takes(const RecvToken& recv) const {
    if (remote_host_of == nullptr) return true;
    const int token = remote_host_of[recv.source] < 0 ? kOwnHost : recv.token;
    return token >= begin && token < end;
  }
};

// DispatchOutputs, with null for each that is not wanted.
struct Outputs {
  Row counts, totals, ends, source_ends;
  Matrix ids, slot_experts, slot_weights;
  Matrix exponents;            // Of the first group.
  std::int64_t group_gap = 0;  // Bytes between where one group's exponents would go on and the next one's.
  bool local_weights = false;
};

struct DispatchCall {
  Endpoint at;
  RouteView route;
  CallInfo info;
  bool plan = false;           // Whether the route is new. If not, there are no ids.
  bool count_on_host = false;  // Whether the host waits for Report::rows_needed.
  bool drop = false;           // Whether rows past the capacity are no error.
  bool vote = false;
  bool by_token = false;
  bool skips_bad_ids = false;
  bool has_outputs = false;  // Every call reads this, so it lies beside the fields that they read anyway.
  int tokens = 0;
  Packing packing;
  int capacity = 0;
  int wire_bytes = 0;  // Of a token.
  RowShape shape;      // Of the rows in the outbox, and of the result.
  Planes x;
  QuantizeJob quantize;  // From x to the outbox. If it has no format, x is copied.
  Matrix ids, weights;

  // The results. Only `receive` needs them.
  Planes rows;
  Matrix row_weights;
  Chunk chunk;

  // For a pipelined layer, as pipeline/box_copies.h explains.
  int met_groups = kAllGroups;       // `meet` waits only for the tokens of this many groups.
  std::byte* outbox_copy = nullptr;  // If there is one, this rank's own tokens are read there.

  Outputs outputs;
  DeviceErrors* errors = nullptr;  // In place of the report, if the exchange is local.

  // Whether `receive` writes more than rows by expert and their weights.
  TY_HD bool has_other_layout() const { return by_token || outputs.exponents; }

  TY_HD bool fills_outbox() const { return !at.local(); }

  TY_HD Row outbox_row(WindowView window, int token, int plane) const {
    return {window.outbox(token) + outbox_offset(shape, plane), size_of(shape.dtype[plane])};
  }

  TY_HD Row source_row(const RecvToken& recv, int plane) const {
    if (at.local()) return x.of[plane].row(recv.token);
    std::byte* row = recv.source == at.rank && outbox_copy != nullptr
                         ? outbox_copy + recv.token * at.layout.row_bytes
                         : at.box_of(recv.source).outbox(recv.token);
    return {row + outbox_offset(shape, plane), size_of(shape.dtype[plane])};
  }
};

// One row of a weighted sum.
struct Term {
  Row row;
  float weight = 1.0F;
};

inline constexpr int kMaxBiases = 2;

struct CombineCall {
  Endpoint at;
  RouteView route;
  CallInfo info;
  int tokens = 0;
  int capacity = 0;
  int wire_bytes = 0;  // Of a sum.
  Format format = Format::kPlain;
  bool drop = false;   // Whether slots past the capacity count as unused, rather than giving NaN.
  bool split = false;  // Whether y may be gone by the time of `receive`.
  bool vote = false;
  Matrix y, weights, out;
  Chunk chunk;  // `receive` sums the tokens from its `begin`.
  int biases = 0;
  Matrix bias[kMaxBiases];
  Matrix given_bias[kMaxBiases];  // If there is one, `send` copies it to `bias`.
  bool source_weights = false;    // Whether the weights come from the tokens' sources.
  Matrix topk_weights, topk_ids;  // This rank's, which `share_weights` publishes.

  // A rank's own share crosses no link, so it is never compressed, and need not pass through the inbox while
  // y is there. With `invariant` it is treated like any other.
  TY_HD bool own_share(int source) const { return source == at.rank && !at.shape().invariant; }
  TY_HD bool sends_to(int source) const { return split || !own_share(source); }

  TY_HD bool has_extras() const { return source_weights || biases != 0; }
  TY_HD bool poisons(int row) const { return row == kDropped && !drop; }

  // Send: tells `source` that one of its sums is NaN because this rank had no room for a row.
  TY_HD void send_overflow(int source) const {
    if (source == at.rank) return;
    store_unfenced(at.box_of(source).overflow(), Overflow{at.rank, route.header().rows_needed});
  }

  // Receive, once the sums have arrived: the overflow that a peer has sent, if any.
  TY_HD Overflow peer_overflow() const {
    return at.local() ? Overflow{} : load_unfenced(at.own_box().overflow());
  }

  TY_HD void report_peer_overflow(Overflow overflow) const {
    if (!overflow) return;
    // First, so that the report's release orders it before the buffer is offered again.
    store_unfenced(at.own_box().overflow(), Overflow{});
    at.report_overflow(overflow);
  }

  TY_HD Term result_term(int row) const { return {y.row(row), weights ? weights.real(row) : 1.0F}; }
  TY_HD Term result_term(int row, int source, int token, int slot) const {
    if (!source_weights) return result_term(row);
    const Tag number = at.state->weight_call;
    const int index = token * at.shape().top_k + slot;
    if (index / 2 >= at.layout.weight_packets) return {y.row(row), at.peer(source).weights(number, 0)[index]};
    const std::uint64_t pair =
        await_packet(at, kInbox, at.own().pushed_weights(number, source)[index / 2], number, source);
    return {y.row(row), same_bits<float>(static_cast<std::uint32_t>(pair >> (index % 2 * 32)))};
  }
  TY_HD Row inbox_row(int source, int token, int place) const {
    return {at.box_of(source).inbox(token, place), size_of(y.dtype)};
  }
};

}  // namespace tokenyard
