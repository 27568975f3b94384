#include <array>
#include <chrono>
#include <cstring>
#include <future>
#include <utility>

#include "core/cpu.h"
#include "core/worker.h"
#include "exchange/cpu/single_thread.h"
#include "exchange/internode/executor.h"

namespace tokenyard::cpu {
namespace {

using relay::Job;

struct RowMover {
  int row_bytes;
  int threads;

  static bool leads() { return true; }
  void copy(std::byte* to, const std::byte* from) const { std::memcpy(to, from, row_bytes); }

  template <class Body>
  void for_each(int begin, int end, Body body) const {
    if (end > begin) for_each_row(end - begin, row_bytes, threads, [&](int index) { body(begin + index); });
  }
};

class ThreadCourier final : public relay::Courier {
 public:
  ThreadCourier(Bootstrap& bootstrap, const ExchangeConfig& config)
      : interrupt_(config.interrupt), carrier_(make_message_carrier(bootstrap, ledger_.link)) {}

  relay::Ledger& ledger() override { return ledger_; }
  bool sizes_on_host(bool /*capturing*/) override { return true; }

  void run(relay::Chore chore, const Job& job, const Context& /*context*/,
           const Interrupt& interrupt) override {
    for (int part = 0; part < parts_of(chore, job.depot); ++part) {
      SoloTeam team(interrupt);
      run_part(chore, team, job, part);
      // Or each mirror in turn would wait out the deadline.
      if (chore >= relay::Chore::kOpen && job.mirror_end(part).stopped()) check_mirrors(job);
    }
  }

  void run(relay::Move move, const Job& job, const Context& context) override {
    for (int part = 0; part < parts_of(move, job.depot); ++part)
      run_part(move, RowMover{job.row_bytes, threads(context)}, job, part);
  }

  Context fork(const Context& caller, bool /*capturing*/) override { return {.sms = threads(caller)}; }

  void post(const Job& job, const Context& /*own*/, std::function<void()> trip) override {
    trips_[job.box()][job.berth] = worker_.run(std::move(trip));
  }

  // The trip keeps the deadline. The pulse tells this host's other ranks that this one is only waiting.
  void join(const Job& job, const Context& /*caller*/) override {
    std::future<void>& trip = trips_[job.box()][job.berth];
    if (job.at.stopped()) return;
    std::uint32_t& pulse = job.at.own().control().pulse;
    while (trip.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      store_release(pulse, pulse + 1);
      if (interrupt_) interrupt_();
    }
    trip.get();
  }

  void transfer(const Shipments& out, const Shipments& in, const Context& /*own*/) override {
    carrier_->transfer(out, in, nullptr);
  }
  void settle(const Context& /*own*/) override {}
  void finish() override {
    worker_.run([] {}).wait();
  }

 private:
  const Interrupt& interrupt_;
  relay::Ledger ledger_;
  std::unique_ptr<Carrier> carrier_;
  std::array<std::array<std::future<void>, kMaxInFlight>, kBoxes> trips_;
  Worker worker_;  // Last, so that it ends first.
};

}  // namespace

std::unique_ptr<relay::Courier> make_courier(Bootstrap& bootstrap, const ExchangeConfig& config) {
  return std::make_unique<ThreadCourier>(bootstrap, config);
}

}  // namespace tokenyard::cpu
