// An Endpoint is what a step needs to know about the rank that runs it: where its window is, how to reach its
// peers' windows, and where to report errors. It is plain data, passed to kernels by value.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"
#include "exchange/layout/expert_map.h"
#include "exchange/layout/window_layout.h"

namespace tokenyard {

// What kernels tell the host. It lives in host memory, so reading it waits for nothing.
struct Report {
  std::int64_t bad_id = 0;  // 0, or an id past the last expert.

  std::int32_t rows_needed = 0;        // By the latest dispatch.
  std::int32_t overflow_needed = 0;    // 0, or the most rows that an overflowing dispatch needed.
  std::int32_t overflow_capacity = 0;  // The capacity of that dispatch.
  Overflow peer_overflow;              // The latest that cost this rank a token.

  std::uint32_t stopped = 0;  // Once set, the fields below say where and why.
  Box box = kOutbox;
  CallNumber call = 0;
  Fault fault;

  bool any_vote = false;  // In the latest call. Only the CPU finds it.
};

// What the host tells kernels. It lives in host memory too, so only long waits and stale graphs read it.
struct StopRequest {
  std::uint32_t made = 0;  // Once set, waits give up, with this fault.
  Fault fault;

  std::uint32_t closed = 0;
  bool status_is_gone = false;  // Once the exchange has closed, the caller may free it.
};

// One rank's end of an exchange, during one call. Variables of this type are called `at`.
struct Endpoint {
  WindowLayout layout;
  int rank = 0;
  std::byte* window = nullptr;
  std::int64_t private_offset = 0;  // From the window to the private state. Always 0 with several hosts.
  Report* report = nullptr;
  CallState* state = nullptr;
  std::int32_t* status = nullptr;  // The caller's, on the device. It may be null.
  double timeout = 0;
  int local_experts = 0;
  bool by_id = false;    // Whether a dispatch is given ids, rather than physical experts.
  bool counted = false;  // Whether calls add to the window's counters.

  int neighbours = 1;         // Ranks that run on this device at the same time, this one included.
  bool host_windows = false;  // Whether a GPU's windows are in host memory.
  StopRequest* stop_request = nullptr;

  TY_HD const Shape& shape() const { return layout.shape; }
  TY_HD int groups() const { return local_experts; }

  // A LocalExchange has no peers, no report and no call state, and its window has no control section or
  // boxes.
  TY_HD bool local() const { return layout.row_bytes == 0; }
  TY_HD bool stopped() const { return !local() && own().control().stopped != 0; }
  TY_HD bool gone(int other) const { return load_acquire(own().sent(kOutbox)[other]) == kGone; }
  TY_HD ExpertMap expert_map() const {
    return {window + private_offset, layout, rank, by_id && own().control().epoch_info.looks_up != 0};
  }

  TY_HD void raise_status() const {
    if (status != nullptr) store_unfenced(*status, 1);
  }
  TY_HD void report_overflow(Overflow of_peer) const {
    raise_status();
    store_release(report->peer_overflow, of_peer);
  }
  TY_HD void count(PeerCounter counter, int other, std::uint64_t amount) const {
    if (counted && other != rank) add_to(own().counters(counter)[other], amount);
  }

  TY_HD int buffer_of(int other) const { return shape().in_flight == 1 ? 0 : state->buffer_of[other]; }
  TY_HD WindowView own(int buffer = 0) const { return {window, layout, buffer, private_offset}; }
  TY_HD WindowView peer(int other, int buffer = 0) const {
    return {other == rank ? window : own().peers()[other], layout, buffer};
  }

  // A rank's window at the buffer that it has for this call.
  TY_HD WindowView box_of(int other) const { return peer(other, buffer_of(other)); }
  TY_HD WindowView own_box() const { return own(buffer_of(rank)); }

  // Where this rank writes its metadata for `other`, and where it finds that of `source`.
  TY_HD WindowView metadata_for(int other) const { return peer(other, buffer_of(rank)); }
  TY_HD WindowView metadata_from(int source) const { return own(buffer_of(source)); }
};

}  // namespace tokenyard
