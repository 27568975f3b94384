// Starts NCCL or NVSHMEM, which have their own rendezvous and no deadline for it. Both functions are
// collective.
#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/checks.h"
#include "core/detached.h"
#include "transport/bootstrap.h"

namespace tokenyard {

// Every rank runs `prepare`, and then gets the `id` of the first that is present.
inline void share_id(Bootstrap& bootstrap, std::span<char> id, const std::function<void()>& prepare) {
  const int first = bootstrap.present()[0];
  const auto post = [&] {
    prepare();
    std::string numbers;
    for (const char byte : id.first(bootstrap.rank() == first ? id.size() : 0)) numbers += text(+byte, " ");
    return numbers;
  };
  std::istringstream numbers(bootstrap.all_gather(post)[first]);
  std::generate(id.begin(), id.end(),
                [&] { return static_cast<char>(*std::istream_iterator<int>(numbers)); });
}

// Returns what `start` does. If that fails anywhere, ranks that have died are named before those that failed.
template <class Start>
auto start_together(Bootstrap& bootstrap, const char* library, Start start) {
  // On a large cluster it takes far longer than a call.
  const double seconds = std::max(bootstrap.timeout(), 60.0);
  decltype(start()) started{};
  const auto attempt = [&]() -> std::string {
    auto result = run_within(seconds, bootstrap.interrupt(), std::move(start));
    if (!result.valid()) return text("it took over ", seconds, " s.");
    try {
      started = result.get();
      return "";
    } catch (const std::runtime_error& error) {
      return error.what();
    }
  };
  for (int rank = 0; const std::string& problem : bootstrap.all_gather(attempt)) {
    if (!problem.empty()) {
      throw std::runtime_error(
          text(library, " did not start on rank ", rank, ": ", problem,
               " Check that the hosts reach each other over the interface that it chose."));
    }
    ++rank;
  }
  return started;
}

}  // namespace tokenyard
