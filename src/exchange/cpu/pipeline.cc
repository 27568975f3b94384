// The WaveSteps of the CPU back end.
#include <cstring>
#include <vector>

#include "exchange/cpu/single_thread.h"
#include "exchange/pipeline/backend.h"

namespace tokenyard::cpu {
namespace {

class HostWaveSteps final : public WaveSteps {
 public:
  void plan(const WavePlan& plan, const Context& /*context*/) override {
    place_tokens(plan, 0, 1);
    const Interrupt never;
    SingleThread threads(never);
    for (int wave = 0; wave < plan.waves.count; ++wave) {
      for (const WaveList& list : {plan.pulls, plan.sums}) list_wave(threads, plan.call.route, list, wave);
    }
  }

  void announce_summed(const Endpoint& at, int groups, const Context& /*context*/) override {
    tokenyard::announce_summed(at, groups, 0, 1);
  }

  void copy(const InboxCopy& copy, const Context& /*context*/) override {
    if (copy.at.stopped()) return;
    std::vector<int> summed(copy.at.shape().ranks);
    for (int peer = 0; peer < copy.at.shape().ranks; ++peer) summed[peer] = copy.groups_summed_by(peer);
    for (int row = 0; row < copy.rows; ++row) {
      if (copy.takes(row, summed.data()))
        std::memcpy(copy.to + row * copy.at.layout.row_bytes, copy.from(row).data, copy.shape.bytes(kData));
    }
  }
};

}  // namespace

std::unique_ptr<WaveSteps> make_wave_steps() { return std::make_unique<HostWaveSteps>(); }

}  // namespace tokenyard::cpu
