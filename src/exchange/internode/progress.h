// How the chunks of a large call wait for each other.
//
// In a dispatch each relay window publishes how many of its tokens have arrived. In a combine each of the
// host's own ranks publishes for how many of every relay window's tokens it has sent its sums. Both go
// through their calls in order, so one growing number is enough: the call's number, then the count.
#pragma once

#include <cstdint>

#include "exchange/internode/job.h"
#include "exchange/protocol/sequencing.h"

namespace tokenyard::internode {

TY_HD std::uint64_t progress_of(const Endpoint& at, int tokens) {
  return std::uint64_t{at.state->call} << 32 | static_cast<std::uint32_t>(tokens);
}

TY_HD void publish_progress(const Endpoint& at, Box box, int tokens) {
  if (!at.stopped()) store_release(at.own().control().progress[box], progress_of(at, tokens));
}

struct AllReached {
  const Job& job;
  const Endpoint& at;
  std::uint64_t wanted;

  TY_HD bool missing(int peer) const {
    const bool publishes = job.is_remote(peer) == (job.box() == kOutbox);
    // The difference survives the wrap of the call's number.
    return publishes && !at.gone(peer) &&
           static_cast<std::int64_t>(load_acquire(at.peer(peer).control().progress[job.box()]) - wanted) < 0;
  }
};

// Until the tokens of the job's chunk are ready.
template <class Threads>
TY_HD void await_progress(Threads& threads, const Job& job, const Endpoint& at) {
  if (at.stopped()) return;
  await_peers(threads, at, job.box(), own_signal(at), AllReached{job, at, progress_of(at, job.chunk.end)});
}

}  // namespace tokenyard::internode
