// Ranks find each other through a key-value store. Unlike a collective, a store can tell who is missing.
#pragma once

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
};

// One rank's membership of a group. The default is a rank on its own, which needs no store.
struct RankGroup {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Store> store;
};

// The members of a group of `size` ranks, for the threads of this process.
std::vector<RankGroup> local_group(int size);

}  // namespace tokenyard
