#include "exchange/setup.h"

#include <algorithm>
#include <sstream>

#include "core/checks.h"
#include "exchange/arguments.h"
#include "exchange/sequencing.h"

namespace tokenyard {
namespace {

std::string describe(const ExchangeConfig& config) {
  return text("num_experts ", config.num_experts, " top_k ", config.top_k, " hidden ", config.hidden,
              " max_tokens ", config.max_tokens, " in_flight ", config.in_flight, " on_overflow ",
              config.on_overflow == OnOverflow::kDrop ? "'drop'" : "'raise'", " invariant ",
              config.invariant ? "True" : "False", " device ", config.device.is_cuda() ? "cuda" : "cpu");
}

void require_agreement(const std::vector<std::string>& descriptions) {
  for (std::size_t rank = 1; rank < descriptions.size(); ++rank) {
    std::istringstream first(descriptions[0]);
    std::istringstream other(descriptions[rank]);
    std::string name, expected, found;
    while (first >> name >> expected && other >> name >> found) {
      if (found == expected) continue;
      throw ValueError(text(name, " is ", expected, " on rank 0 and ", found, " on rank ", rank,
                            ", but must be the same on every rank."));
    }
  }
}

// The control section, the flags and the table of peers, as they are before the first call.
std::vector<std::byte> window_head(const WindowLayout& layout, const Windows& windows) {
  std::vector<std::byte> head(layout.tokens);
  reset_signals(head.data(), layout);
  std::ranges::transform(windows.by_rank, WindowView(head.data(), layout, 0).peers(),
                         [](const auto& window) { return window->data(); });
  return head;
}

}  // namespace

Connection set_up(const RankGroup& group, const ExchangeConfig& config) {
  Bootstrap bootstrap(group, config.timeout, config.interrupt);
  Connection connection;
  Endpoint& at = connection.at;
  require_agreement(bootstrap.all_gather([&] {
    at.layout = layout_for(checked_shape(config, group.size), config.device);
    return describe(config);
  }));
  connection.windows =
      connect(bootstrap, config.device, ReturnLayout(at.layout).bytes(), [&](const Windows& windows) {
        windows.by_rank[group.rank]->initialise(window_head(at.layout, windows));
        connection.timeline = make_timeline(config.device);
      });
  at.rank = group.rank;
  at.window = connection.windows.by_rank[group.rank]->data();
  at.report = &connection.timeline->report();
  at.ticket = &at.own().control().ticket;
  at.timeout = config.timeout;
  at.neighbours = static_cast<int>(connection.windows.neighbours.size());
  return connection;
}

}  // namespace tokenyard
