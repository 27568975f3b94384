// A rank that waits for its peers in the store makes no calls. If a peer waits for it in a dispatch or a
// combine meanwhile, each would wait out its deadline and then blame the other. The rank in the store polls
// one of these interrupts, which stops the exchange instead, so that the peer gets a MismatchError that says
// what happened.
#pragma once

#include <array>

#include "exchange/runtime/communicator.h"

namespace tokenyard {

// For a rank that will make no more calls on these windows, and holds their lock. It stops the exchange once
// the peers have had time to get through the calls that this rank has finished.
Interrupt stop_if_kept_waiting(Communicator& communicator, const Context& context);

// For a rank whose exchanges on `group` may yet go on. It stops one, and throws, only if a peer of this host
// has been waiting in one of its calls for a quarter of the timeout. `context` is for `device`.
Interrupt watch_for_calls(const RankGroup& group, Device device, const Context& context);

// The numbers of the last dispatch and the last combine that a rank of this host has started, from its
// window.
using CallsStarted = std::array<CallNumber, kBoxes>;
CallsStarted calls_started_by(int rank, const Connection& connection, const Context& context);

}  // namespace tokenyard
