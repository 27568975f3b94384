// The WaveSteps of the CPU back end.
#include <cstring>
#include <vector>

#include "exchange/cpu/single_thread.h"
#include "exchange/pipeline/backend.h"

namespace tokenyard::cpu {
namespace {

template <class Takes>
void copy_rows(const BoxCopy& copy, Takes takes) {
  if (copy.at.stopped()) return;
  for (int row = 0; row < copy.rows; ++row) {
    if (takes(row)) std::memcpy(copy.to + copy.offset(row), copy.source(row).data, copy.shape.bytes(kData));
  }
}

class HostWaveSteps final : public WaveSteps {
 public:
  explicit HostWaveSteps(const Interrupt& interrupt) : interrupt_(interrupt) {}

  void plan(const WavePlan& plan, const Context& /*context*/) override {
    place_tokens(plan, 0, 1);
    SingleThread threads(interrupt_);
    for (int wave = 0; wave < plan.waves.count; ++wave) {
      for (const WaveList& list : {plan.pulls, plan.sums}) list_wave(threads, plan.call.route, list, wave);
    }
  }

  void announce_groups(const Endpoint& at, Box box, int groups, const Context& /*context*/) override {
    tokenyard::announce_groups(at, box, groups, 0, 1);
  }

  void await_outboxes(const Endpoint& at, int groups, const Context& /*context*/) override {
    SingleThread threads(interrupt_);
    tokenyard::await_outboxes(threads, at, groups);
  }

  void copy(const SlotsTransfer& slots, const Context& /*context*/) override {
    for (int part = 0; part < slots.parts() && !slots.at.stopped(); ++part) slots.run(part, 0, 1);
  }

  void copy(const OutboxStage& stage, const Context& /*context*/) override {
    copy_rows(stage, [&](int token) { return stage.takes(token); });
  }

  void copy(const InboxCopy& copy, const Context& /*context*/) override {
    std::vector<int> summed(copy.at.shape().ranks);
    for (int peer = 0; peer < copy.at.shape().ranks; ++peer) summed[peer] = copy.groups_summed_by(peer);
    copy_rows(copy, [&](int row) { return copy.takes(row, summed.data()); });
  }

 private:
  const Interrupt& interrupt_;
};

}  // namespace

std::unique_ptr<WaveSteps> make_wave_steps(const Interrupt& interrupt) {
  return std::make_unique<HostWaveSteps>(interrupt);
}

}  // namespace tokenyard::cpu
