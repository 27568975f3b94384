#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "core/checks.h"
#include "tokenyard/limits.h"
#include "tokenyard/rank_group.h"

namespace tokenyard {
namespace {

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }

  std::optional<std::string> get(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    const auto found = values_.find(key);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

struct MessageQueues {
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::tuple<int, int, int>, std::deque<Message>> queues;  // By channel, sender and receiver.
};

class MemoryLink final : public HostLink {
 public:
  MemoryLink(std::shared_ptr<MessageQueues> shared, int rank) : shared_(std::move(shared)), rank_(rank) {}

  void send(int channel, int peer, Message message) override {
    const std::scoped_lock lock(shared_->mutex);
    shared_->queues[{channel, rank_, peer}].push_back(std::move(message));
    shared_->arrived.notify_all();
  }

  std::optional<Message> receive(int channel, int peer, double seconds) override {
    constexpr double kLongest = 1e9;  // The clock's count must not overflow.
    std::unique_lock lock(shared_->mutex);
    std::deque<Message>& queue = shared_->queues[{channel, peer, rank_}];
    if (!shared_->arrived.wait_for(lock, std::chrono::duration<double>(std::min(seconds, kLongest)),
                                   [&] { return !queue.empty(); }))
      return std::nullopt;
    Message message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

  void flush(int /*channel*/, double /*seconds*/) override {}

 private:
  std::shared_ptr<MessageQueues> shared_;
  int rank_;
};

}  // namespace

std::vector<RankGroup> local_group(int size) {
  require_range("the group's size", size, 1, kMaxRanks);
  const auto store = std::make_shared<MemoryStore>();
  std::vector<RankGroup> members;
  members.reserve(size);
  for (int rank = 0; rank < size; ++rank) members.push_back({rank, size, store});
  return members;
}

std::vector<RankGroup> local_hosts(const std::vector<std::string>& hosts) {
  require_range("the group's size", std::ssize(hosts), 1, kMaxRanks);
  std::vector<RankGroup> members = local_group(static_cast<int>(hosts.size()));
  const auto shared = std::make_shared<MessageQueues>();
  for (RankGroup& member : members) {
    member.link = std::make_shared<MemoryLink>(shared, member.rank);
    member.host = hosts[member.rank];
  }
  return members;
}

}  // namespace tokenyard
