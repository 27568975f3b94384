// GPU ranks' shipments, as NCCL's sends and receives.
#include <algorithm>
#include <mutex>
#include <utility>

#include "core/cuda/handles.h"
#include "core/detached.h"
#include "transport/cuda/nccl.h"
#include "transport/cuda/watchdog.h"
#include "transport/foreign_setup.h"

namespace tokenyard {
namespace {

using gpu::Nccl;

constexpr double kClosingSeconds = 1.0;

// NCCL numbers only the ranks that are present.
int nccl_rank(const std::vector<int>& present, int rank) {
  return static_cast<int>(std::ranges::lower_bound(present, rank) - present.begin());
}

// Neighbours in memory travel as one. Both ends have the same neighbours.
Shipments for_nccl(const Shipments& list, const std::vector<int>& present) {
  Shipments fewer;
  for (Shipment next : list) {
    next.peer = nccl_rank(present, next.peer);
    if (!fewer.empty() && fewer.back().peer == next.peer &&
        fewer.back().data + fewer.back().bytes == next.data) {
      fewer.back().bytes += next.bytes;
    } else {
      fewer.push_back(next);
    }
  }
  return fewer;
}

int send_and_receive(Nccl::Comm comm, const Shipments& out, const Shipments& in, cudaStream_t stream) {
  const Nccl& nccl = Nccl::get();
  int result = nccl.group_start();
  for (const Shipment& part : out)
    result = result != 0 ? result : nccl.send(part.data, part.bytes, Nccl::kBytes, part.peer, comm, stream);
  for (const Shipment& part : in)
    result =
        result != 0 ? result : nccl.receive(part.data, part.bytes, Nccl::kBytes, part.peer, comm, stream);
  const int ended = nccl.group_end();
  return result != 0 ? result : ended;
}

// NCCL connects to a peer in its first transfer, and blocks the host for it. So that one is made here.
Nccl::Comm open_comm(Device device, Nccl::Id id, int rank, const std::vector<int>& present,
                     const std::vector<int>& peers) {
  constexpr int kBytes = 16;
  const Nccl& nccl = Nccl::get();
  const gpu::OnDevice on(device);
  Nccl::Comm comm = nullptr;
  nccl.check(nccl.init(&comm, static_cast<int>(present.size()), id, nccl_rank(present, rank)),
             "ncclCommInitRank");
  const gpu::UrgentStream stream;
  const auto scratch = gpu::allocate((std::ssize(peers) + 1) * kBytes, device, stream.get());
  auto* next = static_cast<std::byte*>(scratch.get());
  Shipments out, in;
  for (const int peer : peers) {
    out.push_back({peer, static_cast<std::byte*>(scratch.get()), kBytes});
    in.push_back({peer, next += kBytes, kBytes});
  }
  nccl.check(send_and_receive(comm, for_nccl(out, present), for_nccl(in, present), stream.get()),
             "NCCL's first transfer");
  gpu::check(cudaStreamSynchronize(stream.get()), "NCCL's first transfer");
  return comm;
}

class NcclCarrier final : public Carrier {
 public:
  NcclCarrier(Nccl::Comm comm, LinkState& state, Device device, std::vector<int> peers,
              const Bootstrap& bootstrap)
      : comm_(comm),
        state_(state),
        device_(device),
        peers_(std::move(peers)),
        present_(bootstrap.present()),
        timeout_(bootstrap.timeout()),
        interrupt_(bootstrap.interrupt()),
        watchdog_(gpu::start_watchdog(state, timeout_, [this] {
          const std::scoped_lock lock(mutex_);
          if (comm_ != nullptr) break_link();
        })) {}

  // NCCL would wait for every graph that has captured a transfer to be destroyed, which may be at exit.
  ~NcclCarrier() override {
    watchdog_ = {};
    if (comm_ == nullptr || captured_) return;
    const auto end = load_acquire(state_.given_up) != 0 ? Nccl::get().abort : Nccl::get().destroy;
    run_within(kClosingSeconds, {}, [end, comm = comm_] { end(comm); });
  }

  void transfer(const Shipments& out, const Shipments& in, void* stream) override {
    std::unique_lock lock(mutex_);
    if (comm_ == nullptr) return;
    captured_ = captured_ || gpu::is_capturing(stream);
    const gpu::Queue queue(device_, {.stream = stream});
    std::int64_t bytes = 0;
    for (const Shipment& part : out) bytes += part.bytes;
    gpu::beat(queue, state_);
    const int result = send_and_receive(comm_, for_nccl(out, present_), for_nccl(in, present_), queue.stream);
    gpu::beat(queue, state_, bytes);
    if (result != Nccl::kSystemError && result != Nccl::kRemoteError)
      return Nccl::get().check(result, "A transfer over NCCL");
    lock.unlock();
    await_deadline();
    lock.lock();
    if (comm_ != nullptr) break_link();
  }

 private:
  // NCCL may see at once that a peer has died, but does not say which. The living answer a roll call only at
  // their own deadlines, so an earlier one would blame them too.
  void await_deadline() const {
    Waiter waiter(interrupt_);
    while (load_acquire(state_.broken) == 0 && load_acquire(state_.given_up) == 0 &&
           waiter.seconds() < timeout_)
      waiter.pause();
  }

  void break_link() {
    gpu::mark_broken(state_, peers_);
    run_within(kClosingSeconds, {}, [comm = std::exchange(comm_, nullptr)] { Nccl::get().abort(comm); });
  }

  Nccl::Comm comm_;
  LinkState& state_;
  Device device_;
  std::vector<int> peers_;
  std::vector<int> present_;
  double timeout_;
  Interrupt interrupt_;
  bool captured_ = false;
  std::mutex mutex_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Carrier> make_nccl_carrier(Bootstrap& bootstrap, LinkState& state, Device device,
                                           const std::vector<int>& peers) {
  Nccl::Id id{};
  share_id(bootstrap, id.bytes, [&] {
    const Nccl& nccl = Nccl::get();
    if (bootstrap.rank() == bootstrap.present()[0]) nccl.check(nccl.make_id(&id), "ncclGetUniqueId");
  });
  Nccl::Comm comm = start_together(
      bootstrap, "NCCL", [device, id, rank = bootstrap.rank(), present = bootstrap.present(), peers] {
        return open_comm(device, id, rank, present, peers);
      });
  return std::make_unique<NcclCarrier>(comm, state, device, peers, bootstrap);
}

}  // namespace tokenyard
