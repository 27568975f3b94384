// The transport of CPU ranks. It joins a send_recv's transfers into one message for each peer, and sends
// those over the group's HostLink.
#include <algorithm>
#include <map>

#include "core/checks.h"
#include "transport/transport.h"

namespace tokenyard {
namespace {

std::map<int, Transfers> by_peer(const Transfers& all) {
  std::map<int, Transfers> lists;
  for (const Transfer& transfer : all) lists[transfer.peer].push_back(transfer);
  return lists;
}

std::int64_t bytes_of(const Transfers& list) {
  std::int64_t bytes = 0;
  for (const Transfer& transfer : list) bytes += transfer.bytes;
  return bytes;
}

class HostLinkTransport final : public Transport {
 public:
  HostLinkTransport(const Bootstrap& bootstrap, LinkState& state)
      : link_(bootstrap.group().link),
        channel_(bootstrap.number()),
        timeout_(bootstrap.timeout()),
        state_(state) {}

  // Other ranks may still need what this one has sent.
  ~HostLinkTransport() override { link_->flush(channel_, failed() ? kMoment : timeout_); }

  void send_recv(const Transfers& out, const Transfers& in, void* /*stream*/) override {
    if (failed()) return;
    for (const auto& [peer, list] : by_peer(out)) send(peer, list);
    const Interrupt never;
    const Waiter clock(never);
    for (const auto& [peer, list] : by_peer(in)) {
      if (!receive(peer, list, std::max(timeout_ - clock.seconds(), kMoment))) state_.silent.add(peer);
    }
    if (!state_.silent.empty()) store_release(state_.broken, 1U);
  }

 private:
  // What a peer still gets when an earlier one has used up the time, so that it is not blamed as well.
  static constexpr double kMoment = 0.05;

  bool failed() const { return state_.broken != 0 || state_.given_up != 0; }

  void send(int peer, const Transfers& list) const {
    Message message;
    message.reserve(bytes_of(list));
    for (const Transfer& part : list) message.insert(message.end(), part.data, part.data + part.bytes);
    store_release(state_.bytes_sent, state_.bytes_sent + std::ssize(message));
    link_->send(channel_, peer, std::move(message));
  }

  bool receive(int peer, const Transfers& list, double seconds) const {
    const std::optional<Message> message = link_->receive(channel_, peer, seconds);
    if (!message || std::ssize(*message) != bytes_of(list)) return false;
    auto next = message->begin();
    for (const Transfer& part : list) next = std::ranges::copy_n(next, part.bytes, part.data).in;
    return true;
  }

  std::shared_ptr<HostLink> link_;
  int channel_;
  double timeout_;
  LinkState& state_;
};

}  // namespace

std::unique_ptr<Transport> make_host_link_transport(Bootstrap& bootstrap, LinkState& state) {
  bootstrap.all_gather([&] {
    const std::shared_ptr<HostLink>& link = bootstrap.group().link;
    if (!link) throw ValueError("group has CPU ranks on several hosts, so it needs a link.");
    if (bootstrap.excluded().empty() && !bootstrap.after_failure()) {
      link->open(bootstrap.number(), bootstrap.patience());
    } else {
      link->open_among(bootstrap.number(), bootstrap.patience(), bootstrap.present());
    }
    return std::string();
  });
  return std::make_unique<HostLinkTransport>(bootstrap, state);
}

}  // namespace tokenyard
