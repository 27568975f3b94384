// Ranks find each other through a key-value store. Unlike a collective, a store can tell who is missing.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace tokenyard {

// Shared by all ranks of a group. Neither call waits for another rank.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;

  // After a failure, whoever serves the store may be out of reach. Until the next call of this, a request
  // should throw rather than take longer.
  virtual void limit_waits(double /*seconds*/) {}

  // The same for all stores that stand for one group.
  virtual const void* identity() const { return this; }
};

using Message = std::vector<std::byte>;

// Carries one CPU rank's messages to and from the ranks of other hosts. Each exchange has a channel, and uses
// it from a thread of its own. Between two ranks, a channel's messages keep their order.
class HostLink {
 public:
  virtual ~HostLink() = default;

  // Every rank calls this before it uses a channel. It returns within this time.
  virtual void open(int /*channel*/, double /*seconds*/) {}

  // In place of `open` after a failure. Only those that are `present` call it.
  virtual void open_among(int channel, double seconds, const std::vector<int>& /*present*/) {
    open(channel, seconds);
  }

  // It does not wait, and a peer that has gone is no error.
  virtual void send(int channel, int peer, Message message) = 0;

  // Nothing if the peer has gone, or takes longer than this.
  virtual std::optional<Message> receive(int channel, int peer, double seconds) = 0;

  // Waits, for no longer than this, until what was sent no longer depends on this process. It is the
  // last call on a channel.
  virtual void flush(int channel, double seconds) = 0;
};

// One rank's membership of a group. The default is a rank on its own, which needs no store.
struct RankGroup {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;
  std::shared_ptr<HostLink> link{};   // Only CPU ranks on several hosts need one.
  std::optional<std::string> host{};  // In place of TOKENYARD_HOST_ID.
};

// Collective. Runs `step`, and returns its result on each rank. If it throws on one rank, every rank throws.
// It may take any time: `timeout` bounds how much later than this rank a peer may start it, or finish it.
// The `excluded` ranks take no part, and their results are empty.
std::vector<std::string> all_gather(const RankGroup& group, double timeout,
                                    const std::function<std::string()>& step,
                                    const std::function<void()>& interrupt = {},
                                    const std::vector<int>& excluded = {});

// Tells the peers that are making an Exchange why this rank cannot, and throws `error`.
[[noreturn]] void refuse_set_up(const RankGroup& group, double timeout, const std::exception_ptr& error,
                                const std::function<void()>& interrupt = {});

// The members of a group of `size` ranks, for the threads of this process.
std::vector<RankGroup> local_group(int size);

// The same, with each rank behaving as if it were on the host of that name. Their link is this process's
// memory.
std::vector<RankGroup> local_hosts(const std::vector<std::string>& hosts);

}  // namespace tokenyard
