#include "transport/bootstrap.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <sstream>
#include <utility>

#include "core/checks.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// The first character of what a rank posts.
constexpr char kDone = '+', kBadArgument = '?', kTimedOut = '@', kFailed = '!', kExcluding = '-';

// A peer may be inside a step, waiting out its own deadline. This gives it time to post whom it blames.
constexpr double kGraceSeconds = 0.5;

// The survivors of a failure may find it this far apart.
constexpr double kLeewaySeconds = 2.0;

}  // namespace

PeerTimeout peer_timeout(int rank, double seconds, const std::vector<int>& at_fault, std::string_view what) {
  std::string names;
  for (const int peer : at_fault) names += text(names.empty() ? "" : ", ", peer);
  const std::string event = at_fault == std::vector{rank}
                                ? " was given up on by its peers"
                                : text(" gave up on rank", at_fault.size() > 1 ? "s " : " ", names);
  return {text("rank ", rank, event, " in ", what, " (timeout ", seconds,
               " s). Check that every rank is alive and makes the same calls."),
          at_fault};
}

std::string write_ranks(const std::vector<int>& ranks) {
  std::string written;
  for (const int rank : ranks) written += text(rank, " ");
  return written;
}

std::vector<int> read_ranks(const std::string& written) {
  std::istringstream numbers(written);
  return {std::istream_iterator<int>(numbers), {}};
}

Bootstrap::Bootstrap(RankGroup group, double timeout, Interrupt interrupt, const std::vector<int>& excluded)
    : group_(std::move(group)), timeout_(timeout), interrupt_(std::move(interrupt)) {
  require_range("the group's size", size(), 1, kMaxRanks);
  require_range("the rank", rank(), 0, size() - 1);
  present_.resize(size());
  std::iota(present_.begin(), present_.end(), 0);
  drop(excluded);
  if (size() == 1) return;
  if (!group_.store) throw ValueError(text("The group has ", size(), " ranks, so it needs a store."));
  const std::string counter = text("tokenyard/setups/", rank());
  setup_ = std::stoi(group_.store->get(counter).value_or("0")) + 1;
  group_.store->set(counter, text(setup_));
}

std::string Bootstrap::key(int rank) const { return text("tokenyard/", setup_, "/", step_, "/", rank); }

void Bootstrap::post(char kind, const std::string& body) const {
  group_.store->set(key(rank()), kind + body);
}

std::vector<int> Bootstrap::excluded() const {
  std::vector<int> ranks;
  for (int other = 0; other < size(); ++other) {
    if (!std::ranges::binary_search(present_, other)) ranks.push_back(other);
  }
  return ranks;
}

void Bootstrap::drop(const std::vector<int>& ranks) {
  for (const int other : ranks) {
    if (other == rank()) throw peer_timeout(rank(), timeout_, {rank()}, "exclude");
    std::erase(present_, other);
  }
}

void Bootstrap::exclude(const std::vector<int>& ranks, int last_setup) {
  if (size() == 1) return;
  const auto notice = [&](int other) { return text("tokenyard/", last_setup, "/excluded/", other); };
  if (group_.store->get(notice(rank()))) drop({rank()});
  drop(ranks);
  leeway_ = kLeewaySeconds;
  ++step_;
  post(kExcluding, write_ranks(excluded()));
  collect();
  for (const int other : excluded()) group_.store->set(notice(other), "yes");
}

std::vector<std::string> Bootstrap::all_gather(const std::function<std::string()>& step) {
  if (size() == 1) return {step()};
  ++step_;
  std::string result;
  try {
    result = step();
  } catch (const PeerTimeout& error) {
    post(kTimedOut, write_ranks(error.ranks));
    throw;
  } catch (const std::invalid_argument& error) {
    post(kBadArgument, error.what());
    throw;
  } catch (const std::exception& error) {
    post(kFailed, error.what());
    throw;
  }
  post(kDone, result);
  return collect();
}

std::vector<std::string> Bootstrap::collect() {
  std::vector<std::string> results(size());
  std::vector<int> missing = present_;
  const auto arrived = [&](int peer) {
    if (!std::ranges::binary_search(present_, peer)) return true;
    const auto posted = group_.store->get(key(peer));
    if (!posted) return false;
    const std::string& body = results[peer] = posted->substr(1);
    if (posted->front() == kBadArgument) throw ValueError(text("On rank ", peer, ": ", body));
    if (posted->front() == kFailed)
      throw std::runtime_error(text("Set-up failed on rank ", peer, ": ", body));
    if (posted->front() == kTimedOut) throw peer_timeout(rank(), timeout_, read_ranks(body), "set-up");
    if (posted->front() == kExcluding) drop(read_ranks(body));
    return true;
  };
  for (Waiter waiter(interrupt_);; waiter.pause()) {
    const bool late = waiter.seconds() > patience() + (step_ > 1 ? kGraceSeconds : 0);
    std::erase_if(missing, arrived);
    if (missing.empty()) return results;
    if (late) throw peer_timeout(rank(), timeout_, missing, "set-up");
  }
}

std::vector<std::string> all_gather(const RankGroup& group, double timeout,
                                    const std::function<std::string()>& step, const Interrupt& interrupt) {
  return Bootstrap(group, timeout, interrupt).all_gather(step);
}

}  // namespace tokenyard
