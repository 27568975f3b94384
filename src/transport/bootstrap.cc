#include "transport/bootstrap.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <iterator>
#include <numeric>
#include <sstream>
#include <utility>

#include "core/checks.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// A peer may be inside a step, waiting out its own deadline. This gives it time to post whom it blames.
constexpr double kGraceSeconds = 0.5;

// The survivors of a failure may find it this far apart.
constexpr double kLeewaySeconds = 2.0;

// A rank whose timeout is itself the bad argument still has to tell its peers.
double usable(double timeout) {
  constexpr double kDefault = 60;
  return std::isfinite(timeout) && timeout > 0 ? timeout : kDefault;
}

std::string exclusion_key(int exchange, int rank) { return text("tokenyard/", exchange, "/excluded/", rank); }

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

Bootstrap::Bootstrap(RankGroup group, Purpose purpose, double timeout, Interrupt interrupt,
                     const std::vector<int>& excluded)
    : group_(std::move(group)),
      purpose_(std::move(purpose)),
      timeout_(usable(timeout)),
      interrupt_(std::move(interrupt)) {
  require_range("the group's size", size(), 1, kMaxRanks);
  require_range("the rank", rank(), 0, size() - 1);
  present_.resize(size());
  std::iota(present_.begin(), present_.end(), 0);
  drop(excluded);
  if (size() > 1 && !group_.store)
    throw ValueError(text("The group has ", size(), " ranks, so it needs a store."));
}

double Bootstrap::patience() const { return timeout_ + (after_failure() ? kLeewaySeconds : 0); }

std::string Bootstrap::key(int number, int step, int rank) {
  return text("tokenyard/", number, "/", step, "/", rank);
}

void Bootstrap::post(char kind, const std::string& body) const {
  group_.store->set(key(step_, rank()), kind + body);
}

// It takes back what this rank has posted, so that a late peer does not go on alone.
void Bootstrap::leave(char kind, const std::string& body) const noexcept {
  try {
    post(kind, body);
    if (step_ > 0) group_.store->set(key(0, rank()), kind + body);
  } catch (...) {
    return;  // The caller has an error to throw already, and the peers have their deadlines.
  }
}

std::vector<int> Bootstrap::excluded() const {
  std::vector<int> ranks;
  for (int other = 0; other < size(); ++other) {
    if (!is_present(other)) ranks.push_back(other);
  }
  return ranks;
}

bool Bootstrap::is_present(int rank) const { return std::ranges::binary_search(present_, rank); }

void Bootstrap::drop(const std::vector<int>& ranks) {
  for (const int other : ranks) {
    if (other == rank()) throw peer_timeout(rank(), timeout_, {rank()}, purpose_.call);
    std::erase(present_, other);
  }
}

void Bootstrap::post_exclusions(int exchange) const {
  for (const int other : excluded()) group_.store->set(exclusion_key(exchange, other), "yes");
}

bool Bootstrap::was_excluded(int exchange) const {
  return size() > 1 && group_.store->get(exclusion_key(exchange, rank()));
}

void Bootstrap::require_not_excluded() const {
  if (after_failure() && was_excluded(purpose_.exchange))
    throw peer_timeout(rank(), timeout_, {rank()}, purpose_.call);
}

std::vector<std::string> Bootstrap::all_gather(const std::function<std::string()>& step,
                                               const Interrupt& meanwhile) {
  if (size() == 1) return {step()};
  std::string result;
  try {
    result = step();
  } catch (const std::exception&) {
    refuse(std::current_exception());
    throw;
  }
  const bool met = number_ != 0;
  if (!met) rendezvous(meanwhile);
  ++step_;
  post(kDone, result);
  return collect(met ? meanwhile : Interrupt());
}

bool Bootstrap::refuse(const std::exception_ptr& error) {
  if (size() == 1) return true;
  const auto [kind, body] = [&]() -> std::pair<char, std::string> {
    try {
      std::rethrow_exception(error);
    } catch (const PeerTimeout& timeout) {
      return {kTimedOut, write_ranks(timeout.ranks)};
    } catch (const TypeError& bad) {
      return {kBadType, bad.what()};
    } catch (const std::invalid_argument& bad) {
      return {kBadValue, bad.what()};
    } catch (const std::exception& other) {
      return {kFailed, other.what()};
    }
  }();
  try {
    if (number_ == 0) rendezvous();
    ++step_;
    post(kind, body);
    return true;
  } catch (const std::runtime_error&) {
    if (number_ != 0) leave(kind, body);
    return false;
  }
}

void Bootstrap::throw_if_failed(int peer, const std::string& posted) const {
  const std::string body = posted.substr(1);
  switch (posted.front()) {
    case kBadValue: throw ValueError(text("On rank ", peer, ": ", body));
    case kBadType: throw TypeError(text("On rank ", peer, ": ", body));
    case kFailed: throw std::runtime_error(text("On rank ", peer, ", ", purpose_.call, " failed: ", body));
    case kTimedOut: throw peer_timeout(rank(), timeout_, read_ranks(body), purpose_.call);
    case kLeft:
      throw MismatchError(
          text("rank ", peer, " left ", purpose_.call, " half way. Every rank must repeat it."));
    default: return;
  }
}

std::vector<std::string> Bootstrap::collect(const Interrupt& meanwhile) {
  std::vector<std::string> results(size());
  std::vector<int> missing = present_;
  const auto arrived = [&](int peer) {
    if (!is_present(peer)) return true;
    const auto posted = group_.store->get(key(step_, peer));
    if (!posted) return false;
    throw_if_failed(peer, *posted);
    results[peer] = posted->substr(1);
    if (posted->front() == kExcluding) drop(read_ranks(results[peer]));
    return true;
  };
  const Interrupt interrupt = [&] {
    try {
      if (interrupt_) interrupt_();
      if (meanwhile) meanwhile();
    } catch (...) {
      leave(kLeft, {});
      throw;
    }
  };
  for (Waiter waiter(interrupt);; waiter.pause()) {
    const bool late = waiter.seconds() > patience() + kGraceSeconds;
    std::erase_if(missing, arrived);
    std::erase_if(missing, [this](int peer) { return !is_present(peer); });
    if (missing.empty()) return results;
    if (waiter.seconds() < kQuietSeconds) continue;
    // A peer may have given up in an earlier step, just as this rank got through it.
    for (const int peer : missing) throw_if_failed(peer, group_.store->get(key(0, peer)).value_or("+"));
    if (!late) continue;
    leave(kTimedOut, write_ranks(missing));
    throw peer_timeout(rank(), timeout_, missing, purpose_.call);
  }
}

std::vector<std::string> all_gather(const RankGroup& group, double timeout,
                                    const std::function<std::string()>& step, const Interrupt& interrupt,
                                    const std::vector<int>& excluded) {
  Bootstrap bootstrap(group, {"all_gather()"}, timeout, interrupt, excluded);
  bootstrap.rendezvous();
  return bootstrap.all_gather(step);
}

void refuse_set_up(const RankGroup& group, double timeout, const std::exception_ptr& error,
                   const Interrupt& interrupt) {
  Bootstrap(group, kMakingAnExchange, timeout, interrupt).refuse(error);
  std::rethrow_exception(error);
}

}  // namespace tokenyard
