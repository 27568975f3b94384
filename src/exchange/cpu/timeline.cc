#include <cstring>

#include "core/cpu.h"
#include "exchange/backend.h"

namespace tokenyard::cpu {
namespace {

// A call on the CPU has finished when it returns, so there is nothing to order or to wait for.
class HostTimeline final : public Timeline {
 public:
  Report& report() override { return report_; }
  bool capturing(const Context& /*context*/) override { return false; }
  std::optional<int> share_of_sms(int ranks) override { return std::max(threads({}) / ranks, 1); }
  bool launches_early() override { return false; }
  int waiting_sms() override { return 0; }
  void follow(const Context& /*context*/) override {}
  void mark(const Context& /*context*/) override {}
  void drain(const Interrupt& /*interrupt*/) override {}
  void drain_graphs() override {}
  void copy(void* to, const void* from, std::size_t bytes, const Context& /*context*/) override {
    std::memcpy(to, from, bytes);
  }

 private:
  Report report_;
};

}  // namespace

std::unique_ptr<Timeline> make_timeline() { return std::make_unique<HostTimeline>(); }

}  // namespace tokenyard::cpu
