#include <map>
#include <mutex>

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

}  // namespace

std::vector<RankGroup> local_group(int size) {
  require_range("the group's size", size, 1, kMaxRanks);
  const auto store = std::make_shared<MemoryStore>();
  std::vector<RankGroup> members;
  members.reserve(size);
  for (int rank = 0; rank < size; ++rank) members.push_back({rank, size, store});
  return members;
}

}  // namespace tokenyard
