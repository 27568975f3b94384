// The default transport of GPU ranks: grouped ncclSend and ncclRecv.
#include <algorithm>
#include <iterator>
#include <mutex>
#include <tuple>
#include <utility>

#include "core/cleanup_thread.h"
#include "core/cuda/capture.h"
#include "core/cuda/handles.h"
#include "core/detached.h"
#include "transport/cuda/nccl.h"
#include "transport/cuda/watchdog.h"
#include "transport/library_setup.h"

namespace tokenyard {
namespace {

using gpu::Nccl;

constexpr double kClosingSeconds = 1.0;

// NCCL numbers only the ranks that are present.
int nccl_rank(const std::vector<int>& present, int rank) {
  return static_cast<int>(std::ranges::lower_bound(present, rank) - present.begin());
}

// Transfers that are adjacent in memory travel as one. They are adjacent at both ends.
Transfers for_nccl(const Transfers& list, const std::vector<int>& present) {
  Transfers fewer;
  for (Transfer next : list) {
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

int send_and_receive(Nccl::Comm comm, const Transfers& out, const Transfers& in, cudaStream_t stream) {
  const Nccl& nccl = Nccl::get();
  int result = nccl.group_start();
  for (const Transfer& part : out)
    result = result != 0 ? result : nccl.send(part.data, part.bytes, Nccl::kBytes, part.peer, comm, stream);
  for (const Transfer& part : in)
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
  const gpu::HighPriorityStream stream;
  const auto scratch = gpu::allocate((std::ssize(peers) + 1) * kBytes, device, stream.get());
  auto* next = static_cast<std::byte*>(scratch.get());
  Transfers out, in;
  for (const int peer : peers) {
    out.push_back({peer, static_cast<std::byte*>(scratch.get()), kBytes});
    in.push_back({peer, next += kBytes, kBytes});
  }
  nccl.check(send_and_receive(comm, for_nccl(out, present), for_nccl(in, present), stream.get()),
             "NCCL's first transfer");
  gpu::check(cudaStreamSynchronize(stream.get()), "NCCL's first transfer");
  return comm;
}

// In a graph, NCCL hands each transfer to its proxy thread from a host node. After a failure that thread is
// gone, and once its queue of 2,048 is full the node never returns. So the node runs through this.
struct GuardedNode {
  static void run(void* self) {
    const GuardedNode& node = *static_cast<GuardedNode*>(self);
    if (load_acquire(node.state.broken) != 0) return;
    int result = 0;
    Nccl::get().async_error(node.comm, &result);
    if (result == 0) node.original.fn(node.original.userData);
  }

  cudaHostNodeParams original;
  Nccl::Comm comm;
  LinkState& state;
};

// Guards the host nodes that the capture has gained since it had the nodes `before`.
void guard_host_nodes(const gpu::Capture& capture, const std::vector<cudaGraphNode_t>& before,
                      Nccl::Comm comm, LinkState& state) {
  std::vector<cudaGraphNode_t> added;
  std::ranges::set_difference(capture.nodes(), before, std::back_inserter(added));
  for (cudaGraphNode_t node : added) {
    cudaGraphNodeType type{};
    gpu::check(cudaGraphNodeGetType(node, &type), "cudaGraphNodeGetType");
    if (type != cudaGraphNodeTypeHost) continue;
    const auto guarded = std::make_shared<GuardedNode>(GuardedNode{{}, comm, state});
    gpu::check(cudaGraphHostNodeGetParams(node, &guarded->original), "cudaGraphHostNodeGetParams");
    capture.keep(guarded);
    const cudaHostNodeParams params{GuardedNode::run, guarded.get()};
    gpu::check(cudaGraphHostNodeSetParams(node, &params), "cudaGraphHostNodeSetParams");
  }
}

// NCCL finishes only once the graphs that use `comm` have gone, which may be during the next capture.
void end_comm(Nccl::Comm comm, Device device, bool failed) {
  run_within(kClosingSeconds, {}, [comm, device, end = failed ? Nccl::get().abort : Nccl::get().destroy] {
    // A new thread starts on GPU 0, and NCCL may return to the device that it finds, making a context there.
    const gpu::OnDevice on(device);
    const gpu::RelaxedCaptureMode relaxed;
    end(comm);
  });
}

// Communicators that are no longer used. NCCL's threads free memory in a way that spoils any capture under
// way. So one whose last graph has gone, which may be at any moment, waits for the next set-up or close.
class Unused {
 public:
  static void add(Nccl::Comm comm, Device device, bool failed) {
    const std::scoped_lock lock(get().mutex_);
    get().comms_.emplace_back(comm, device, failed);
  }

  static void end_all() {
    std::unique_lock lock(get().mutex_);
    const auto comms = std::exchange(get().comms_, {});
    lock.unlock();
    for (const auto& [comm, device, failed] : comms) end_comm(comm, device, failed);
  }

 private:
  // Never destroyed, since an Exchange may outlive any static.
  static Unused& get() {
    static auto* const unused = new Unused();
    return *unused;
  }

  std::mutex mutex_;
  std::vector<std::tuple<Nccl::Comm, Device, bool>> comms_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(Nccl::Comm comm, LinkState& state, Device device, std::vector<int> peers,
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

  ~NcclTransport() override {
    watchdog_ = {};
    if (comm_ != nullptr) Unused::add(comm_, device_, load_acquire(state_.given_up) != 0);
    if (!on_cleanup_thread()) Unused::end_all();
  }

  void send_recv(const Transfers& out, const Transfers& in, void* stream) override {
    std::unique_lock lock(mutex_);
    if (comm_ == nullptr) return;
    const gpu::Queue queue(device_, {.stream = stream});
    std::int64_t bytes = 0;
    for (const Transfer& part : out) bytes += part.bytes;
    gpu::mark_transfer(queue, state_);
    const bool capturing = gpu::is_capturing(stream);
    const auto nodes = capturing ? gpu::Capture(stream).nodes() : std::vector<cudaGraphNode_t>();
    const int result = send_and_receive(comm_, for_nccl(out, present_), for_nccl(in, present_), queue.stream);
    if (capturing && result == 0) guard_host_nodes(gpu::Capture(stream), nodes, comm_, state_);
    gpu::mark_transfer(queue, state_, bytes);
    if (result != Nccl::kSystemError && result != Nccl::kRemoteError)
      return Nccl::get().check(result, "A transfer over NCCL");
    lock.unlock();
    await_deadline();
    lock.lock();
    if (comm_ != nullptr) break_link();
  }

 private:
  // NCCL may see at once that a peer has died, but does not say which. The living ranks post to the
  // FailureDetector only at their own deadlines, so a rank that asked it earlier would blame them too.
  void await_deadline() const {
    Waiter waiter(interrupt_);
    while (load_acquire(state_.broken) == 0 && load_acquire(state_.given_up) == 0 &&
           load_acquire(state_.cancelled) == 0 && waiter.seconds() < timeout_)
      waiter.pause();
  }

  void break_link() {
    gpu::mark_broken(state_, peers_);
    end_comm(std::exchange(comm_, nullptr), device_, true);
  }

  Nccl::Comm comm_;
  LinkState& state_;
  Device device_;
  std::vector<int> peers_;
  std::vector<int> present_;
  double timeout_;
  Interrupt interrupt_;
  std::mutex mutex_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(Bootstrap& bootstrap, LinkState& state, Device device,
                                               const std::vector<int>& peers) {
  Unused::end_all();
  Nccl::Id id{};
  share_id(bootstrap, id.bytes, [&] {
    const Nccl& nccl = Nccl::get();
    if (bootstrap.rank() == bootstrap.present()[0]) nccl.check(nccl.make_id(&id), "ncclGetUniqueId");
  });
  Nccl::Comm comm = start_together(
      bootstrap, "NCCL", [device, id, rank = bootstrap.rank(), present = bootstrap.present(), peers] {
        return open_comm(device, id, rank, present, peers);
      });
  return std::make_unique<NcclTransport>(comm, state, device, peers, bootstrap);
}

}  // namespace tokenyard
