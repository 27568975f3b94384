#include <algorithm>
#include <chrono>
#include <utility>

#include "core/cuda/device.cuh"
#include "core/polling_thread.h"
#include "transport/cuda/watchdog.h"

namespace tokenyard::gpu {
namespace {

// For a transfer once the exchange has stopped. It may still be telling the peers so.
constexpr double kLastSeconds = 0.5;

struct BeatArgs {
  LinkState* state;
  std::int64_t bytes;
  const std::uint64_t* total;
};

__global__ void link_beat(const __grid_constant__ BeatArgs args) {
  await_previous_kernel();
  LinkState& state = *args.state;
  if (args.bytes > 0) state.bytes_sent += args.bytes;
  if (args.total != nullptr) state.bytes_sent = static_cast<std::int64_t>(*args.total);
  store_release(state.beats, state.beats + 1);
}

const Kernel kBeat(link_beat);

}  // namespace

void beat(const Queue& queue, LinkState& state, std::int64_t bytes, const std::uint64_t* total) {
  kBeat.launch(queue, {.threads = 1}, {&state, bytes, total});
}

void mark_broken(LinkState& state, const std::vector<int>& peers) {
  if (state.broken != 0) return;
  for (const int peer : peers) state.silent.add(peer);
  store_release(state.broken, 1U);
}

std::jthread start_watchdog(LinkState& state, double timeout, std::function<void()> release) {
  using Clock = Waiter::Clock;
  return start_ticker(
      [&state, timeout, release = std::move(release), seen = 0U, since = Clock::now()]() mutable {
        const std::uint32_t beats = load_acquire(state.beats);
        if (std::exchange(seen, beats) != beats || beats % 2 == 0) since = Clock::now();
        const double patience = load_acquire(state.given_up) != 0 ? std::min(timeout, kLastSeconds) : timeout;
        const bool useless = load_acquire(state.broken) != 0 || load_acquire(state.cancelled) != 0;
        if (beats % 2 == 1 && (useless || Clock::now() - since > std::chrono::duration<double>(patience)))
          release();
      });
}

}  // namespace tokenyard::gpu
