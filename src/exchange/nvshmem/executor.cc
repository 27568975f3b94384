// The RelayExecutor of GPU ranks over NVSHMEM. It collects tasks in a TaskList.
//
// What leads up to a call's sends runs on the caller's stream, so that the data is on its way before the
// caller's next kernel takes the SMs. The executor's own stream then waits for the messages, and runs the
// rest.
#include <algorithm>
#include <stdexcept>

#include "exchange/cuda/relay_executor.h"
#include "exchange/nvshmem/task_list.h"
#include "transport/nvshmem/link.h"
#include "transport/nvshmem/world.h"

namespace tokenyard::gpu {
namespace {

using internode::Job;
using internode::Task;
using Kind = nvshmem::Step::Kind;

class NvshmemExecutor final : public StreamExecutor {
 public:
  NvshmemExecutor(Bootstrap& bootstrap, const ExchangeConfig& config, const std::vector<int>& peers,
                  std::int64_t most_bytes)
      : StreamExecutor(config), link_(bootstrap, report().link, device(), peers, most_bytes) {
    list_.link = link_.channels();
  }

  internode::Sizing sizing(bool /*capturing*/) override { return internode::Sizing::kBySender; }

  void run(Task task, const Job& /*job*/, const Context& /*context*/,
           const Interrupt& /*interrupt*/) override {
    add({.kind = Kind::kTask, .task = task});
  }
  void run(internode::RowTask task, const Job& /*job*/, const Context& /*context*/) override {
    add({.kind = Kind::kRowTask, .row_task = task});
  }

  bool open_and_send(const DispatchCall& call) override {
    list_.dispatch = call;
    add({.kind = Kind::kTask, .task = Task::kOpenOwn});
    add({.kind = Kind::kFillOutbox});
    add({.kind = Kind::kTask, .task = Task::kAnnounceOwn});
    return true;
  }

  void flush(const Job& job, const Context& context) override {
    const OnDevice on(device());
    const Queue queue(device(), context);
    list_.job = job;
    const cudaError_t status =
        nvshmem::plugin().launch(&list_, std::min(queue.sms, nvshmem::kMostBlocks), queue.stream);
    list_.count = 0;
    check(status, "Launching a kernel over NVSHMEM");
  }

  Context fork(const Context& caller, bool capturing) override {
    caller_ = caller.stream;
    return StreamExecutor::fork(caller, capturing);
  }

  // The sends follow the earlier relay calls. They need the relay windows, and the peers' reads of the last
  // messages, which would never come if each rank's own had to wait for its sends to end.
  void send_recv(const Job& job, const Transfers& /*out*/, const Transfers& in, const Context& own) override {
    add({.kind = Kind::kSend});
    order(own.stream, caller_);
    flush(job, {.stream = caller_, .sms = own.sms});
    order(caller_, own.stream);
    link_.await_messages(in, static_cast<cudaStream_t>(own.stream));
    add({.kind = Kind::kReceive});
  }

 private:
  void add(nvshmem::Step step) {
    if (list_.count == nvshmem::TaskList::kMostSteps) throw std::logic_error("A call has too many tasks.");
    list_.steps[list_.count++] = step;
  }

  nvshmem::Link link_;
  nvshmem::TaskList list_;
  void* caller_ = nullptr;  // The stream of the latest fork.
};

}  // namespace

std::unique_ptr<internode::RelayExecutor> make_nvshmem_executor(Bootstrap& bootstrap,
                                                                const ExchangeConfig& config,
                                                                const std::vector<int>& peers,
                                                                std::int64_t most_bytes) {
  return std::make_unique<NvshmemExecutor>(bootstrap, config, peers, most_bytes);
}

}  // namespace tokenyard::gpu
