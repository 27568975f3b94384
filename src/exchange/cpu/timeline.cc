#include <cstring>

#include "core/cpu.h"
#include "exchange/protocol/backend.h"

namespace tokenyard::cpu {
namespace {

// A call on the CPU has finished when it returns, so there is nothing to order or to wait for.
class HostTimeline final : public Timeline {
 public:
  Report& report() override { return report_; }
  StopRequest& stop_request() override { return stop_request_; }
  std::optional<std::uint64_t> capture(const Context& /*context*/) override { return std::nullopt; }
  void give_to_graph(std::shared_ptr<void> /*object*/, const Context& /*context*/) override {}
  void add_event_nodes(const Context& /*context*/) override {}
  std::optional<int> share_of_sms(int ranks) override { return std::max(threads({}) / ranks, 1); }
  bool launches_early() override { return false; }
  int waiting_sms() override { return 0; }
  bool follow(const Context& /*context*/) override { return false; }
  void mark(const Context& /*context*/) override {}
  void mark_launch(std::shared_ptr<void>& /*shared*/, bool /*first*/, const Context& /*context*/) override {}
  void drain(const Interrupt& /*interrupt*/) override {}
  void finish() override {}
  void set_between_calls(std::uint32_t& on_device, std::uint32_t value) override { on_device = value; }
  void close() override {}
  void copy(void* to, const void* from, std::size_t bytes, const Context& /*context*/) override {
    std::memcpy(to, from, bytes);
  }

 private:
  Report report_;
  StopRequest stop_request_;
};

}  // namespace

std::unique_ptr<Timeline> make_timeline() { return std::make_unique<HostTimeline>(); }

}  // namespace tokenyard::cpu
