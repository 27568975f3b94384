#include <algorithm>
#include <memory>
#include <vector>

#include "c/handles.h"
#include "tokenyard/limits.h"

namespace tokenyard::c {
namespace {

class CallbackStore final : public Store {
 public:
  explicit CallbackStore(const ty_rank_group_config& config) : config_(config) {}

  void set(const std::string& key, const std::string& value) override {
    require_success("set", key, config_.set(config_.user, key.c_str(), value.data(), value.size()));
  }

  std::optional<std::string> get(const std::string& key) override {
    for (std::string value(kFirstRoom, '\0');;) {
      std::int64_t bytes = -1;
      require_success("get", key, config_.get(config_.user, key.c_str(), value.data(), value.size(), &bytes));
      if (bytes < 0) return std::nullopt;
      const bool copied = bytes <= std::ssize(value);
      value.resize(bytes);
      if (copied) return value;
    }
  }

  void limit_waits(double seconds) override {
    if (config_.limit_waits != nullptr) config_.limit_waits(config_.user, seconds);
  }

 private:
  static constexpr std::size_t kFirstRoom = 64;

  static void require_success(const std::string& call, const std::string& key, int code) {
    if (code != 0)
      throw std::runtime_error("The store's " + call + " of '" + key + "' returned " + std::to_string(code) +
                               ".");
  }

  ty_rank_group_config config_;
};

RankGroup to_rank_group(const ty_rank_group_config* given) {
  const ty_rank_group_config config = read("config", &required("config", given), TY_RANK_GROUP_CONFIG_INIT);
  const int size = in_range("config->num_ranks", config.num_ranks, 1, kMaxRanks);
  RankGroup group{.rank = in_range("config->rank", config.rank, 0, size - 1), .size = size};
  if (size > 1) {
    required("config->set", config.set);
    required("config->get", config.get);
    group.store = std::make_shared<CallbackStore>(config);
  }
  if (config.host != nullptr) group.host = config.host;
  return group;
}

}  // namespace
}  // namespace tokenyard::c

using namespace tokenyard;
using namespace tokenyard::c;

ty_status ty_rank_group_create(const ty_rank_group_config* config, ty_rank_group** group) {
  clear(group);
  return guarded([&] {
    required("group", group);
    *group = new ty_rank_group{to_rank_group(config)};
  });
}

ty_status ty_local_group(int32_t num_ranks, ty_rank_group** members) {
  return guarded([&] {
    required("members", members);
    std::fill_n(members, in_range("num_ranks", num_ranks, 1, kMaxRanks), nullptr);
    std::vector<std::unique_ptr<ty_rank_group>> made;
    for (const RankGroup& member : local_group(num_ranks)) made.emplace_back(new ty_rank_group{member});
    for (auto& member : made) *members++ = member.release();
  });
}

void ty_rank_group_destroy(ty_rank_group* group) { delete group; }
