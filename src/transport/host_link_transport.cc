// The transport of CPU ranks. It joins a send_recv's transfers into one message for each peer, each
// after its size, and sends those over the group's HostLink.
#include <algorithm>
#include <cstring>
#include <map>
#include <span>

#include "core/checks.h"
#include "transport/transport.h"

namespace tokenyard {
namespace {

std::map<int, Transfers> by_peer(const Transfers& all) {
  std::map<int, Transfers> lists;
  for (const Transfer& transfer : all) lists[transfer.peer].push_back(transfer);
  return lists;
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
    std::int64_t room = 0;
    for (const Transfer& part : list) room += std::int64_t{sizeof(part.bytes)} + part.bytes_to_send();
    message.reserve(room);
    for (const Transfer& part : list) {
      const std::int64_t bytes = part.bytes_to_send();
      const auto size = std::as_bytes(std::span(&bytes, 1));
      message.insert(message.end(), size.begin(), size.end());
      message.insert(message.end(), part.data, part.data + bytes);
    }
    store_release(state_.bytes_sent, state_.bytes_sent + std::ssize(message));
    link_->send(channel_, peer, std::move(message));
  }

  // A peer that makes another call may send other parts than this rank has room for.
  bool receive(int peer, const Transfers& list, double seconds) const {
    const std::optional<Message> message = link_->receive(channel_, peer, seconds);
    if (!message) return false;
    std::span<const std::byte> left(*message);
    for (const Transfer& part : list) {
      std::size_t bytes = 0;
      if (left.size() < sizeof(bytes)) break;
      std::memcpy(&bytes, left.data(), sizeof(bytes));
      left = left.subspan(sizeof(bytes));
      if (bytes > left.size()) return false;
      std::memcpy(part.data, left.data(), std::min(bytes, static_cast<std::size_t>(part.bytes)));
      left = left.subspan(bytes);
    }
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
