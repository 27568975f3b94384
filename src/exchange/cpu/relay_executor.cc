// The RelayExecutor of the CPU back end: a worker thread. With the link NVSHMEM it follows that link's
// protocol, over the group.
#include <array>
#include <chrono>
#include <cstring>
#include <future>
#include <utility>
#include <vector>

#include "core/cpu.h"
#include "core/worker.h"
#include "exchange/cpu/single_thread.h"
#include "exchange/internode/executor.h"
#include "exchange/layout/config.h"
#include "formats/compression.h"

namespace tokenyard::cpu {
namespace {

using internode::Job;
using internode::Sizing;

// The `Rows` of internode/tasks.h. Its sums have the same order and rounding points as on a GPU.
struct ThreadRows {
  const Job& job;
  int threads;

  static bool leads() { return true; }
  void copy(std::byte* to, const std::byte* from) const { std::memcpy(to, from, job.row_bytes); }

  void sum(const internode::Sum& sum) const {
    const CombineCall& call = job.combine;
    const int width = call.at.shape().hidden;
    const bool compresses = call.format != Format::kPlain;
    static thread_local std::vector<float> sums;
    sums.assign(width, 0.0F);
    internode::for_each_slot(sum.terms, [&](int bit) {
      const Term term = sum.term(call, bit);
      if (compresses && sum.rows == nullptr)
        return add_compressed(call.format, term.row.data, width, sums.data());
      accumulate(term.row, call.y.dtype, width, term.weight, sums.data());
    });
    for (float& value : sums) value *= sum.scale;
    if (compresses && sum.to_travels) return compress(call.format, sums.data(), width, sum.to);
    narrow(sums.data(), width, call.y.dtype, {sum.to, size_of(call.y.dtype)});
  }

  template <class Body>
  static void for_each_entry(int count, Body body) {
    for (int entry = 0; entry < count; ++entry) body(entry);
  }

  template <class Body>
  void for_each(int begin, int end, Body body) const {
    if (end > begin)
      for_each_row(end - begin, job.row_bytes, threads, [&](int index) { body(begin + index); });
  }
};

class ThreadExecutor final : public internode::RelayExecutor {
 public:
  ThreadExecutor(Bootstrap& bootstrap, const ExchangeConfig& config)
      : interrupt_(config.interrupt),
        sizing_(link_of(config) == GpuLink::kNvshmem ? Sizing::kBySender : Sizing::kOnHost),
        transport_(make_host_link_transport(bootstrap, report_.link)) {}

  internode::RelayReport& report() override { return report_; }
  Sizing sizing(bool /*capturing*/) override { return sizing_; }

  void run(internode::Task task, const Job& job, const Context& /*context*/,
           const Interrupt& interrupt) override {
    for (int part = 0; part < parts_of(task, job.staging); ++part) {
      SingleThread threads(interrupt);
      run_part(task, threads, job, part);
      // Otherwise each relay window in turn would wait out the deadline.
      if (task >= internode::Task::kOpen && job.source_endpoint(part).stopped()) check_relay_windows(job);
    }
  }

  void run(internode::RowTask task, const Job& job, const Context& context) override {
    const ThreadRows rows{job, threads(context)};
    for (int part = 0; part < parts_of(task, job.staging); ++part) run_part(task, rows, job, part);
  }

  Context fork(const Context& caller, bool /*capturing*/) override { return {.sms = threads(caller)}; }

  void post(const Job& job, const Context& /*own*/, std::function<void()> relay_call) override {
    relay_calls_[job.box()][job.staging_slot] = worker_.run(std::move(relay_call));
  }

  // The relay call keeps the deadline. The heartbeat tells this host's other ranks that this one is only
  // waiting.
  void join(const Job& job, const Context& /*caller*/) override {
    std::future<void>& relay_call = relay_calls_[job.box()][job.staging_slot];
    if (job.at.stopped()) return;
    std::uint32_t& heartbeat = job.at.own().control().heartbeat;
    while (relay_call.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      store_release(heartbeat, heartbeat + 1);
      if (interrupt_) interrupt_();
    }
    relay_call.get();
  }

  void send_recv(const Job& /*job*/, const Transfers& out, const Transfers& in,
                 const Context& /*own*/) override {
    transport_->send_recv(out, in, nullptr);
  }
  void synchronize(const Context& /*own*/) override {}
  void finish() override {
    worker_.run([] {}).wait();
  }

 private:
  const Interrupt& interrupt_;
  Sizing sizing_;
  internode::RelayReport report_;
  std::unique_ptr<Transport> transport_;
  std::array<std::array<std::future<void>, kMaxInFlight>, kBoxes> relay_calls_;
  Worker worker_;  // Last, so that it ends first.
};

}  // namespace

std::unique_ptr<internode::RelayExecutor> make_relay_executor(Bootstrap& bootstrap,
                                                              const ExchangeConfig& config) {
  return std::make_unique<ThreadExecutor>(bootstrap, config);
}

}  // namespace tokenyard::cpu
