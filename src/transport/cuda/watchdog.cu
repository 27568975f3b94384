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

struct MarkArgs {
  LinkState* state;
  std::int64_t bytes;
  const std::uint64_t* total;
};

__global__ void link_mark(const __grid_constant__ MarkArgs args) {
  await_previous_kernel();
  LinkState& state = *args.state;
  if (args.bytes > 0) state.bytes_sent += args.bytes;
  if (args.total != nullptr) state.bytes_sent = static_cast<std::int64_t>(*args.total);
  store_release(state.transfer_marks, state.transfer_marks + 1);
}

const Kernel kMark(link_mark);

}  // namespace

void mark_transfer(const Queue& queue, LinkState& state, std::int64_t bytes, const std::uint64_t* total) {
  kMark.launch(queue, {.threads = 1}, {&state, bytes, total});
}

void mark_broken(LinkState& state, const std::vector<int>& peers) {
  if (state.broken != 0) return;
  for (const int peer : peers) state.silent.add(peer);
  store_release(state.broken, 1U);
}

std::jthread start_watchdog(LinkState& state, double timeout, std::function<void()> release) {
  using Clock = Waiter::Clock;
  return start_polling_thread(
      [&state, timeout, release = std::move(release), seen = 0U, since = Clock::now()]() mutable {
        const std::uint32_t transfer_marks = load_acquire(state.transfer_marks);
        if (std::exchange(seen, transfer_marks) != transfer_marks || transfer_marks % 2 == 0)
          since = Clock::now();
        const double patience = load_acquire(state.given_up) != 0 ? std::min(timeout, kLastSeconds) : timeout;
        const bool useless = load_acquire(state.broken) != 0 || load_acquire(state.cancelled) != 0;
        if (transfer_marks % 2 == 1 &&
            (useless || Clock::now() - since > std::chrono::duration<double>(patience)))
          release();
      });
}

}  // namespace tokenyard::gpu
