// One collective operation over the group's key-value store. It begins with a rendezvous, in which the ranks
// wait for each other and check that they have come for the same purpose. Then they take steps together, each
// of which is an all-gather. Each wait has a deadline, and names who missed it.
//
// A rendezvous has a number, and its own keys. A rank starts at one past its last, and follows any peer that
// is further on. So it does not matter how many attempts each rank has made, or which it had no part in.
#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/waiter.h"
#include "tokenyard/errors.h"
#include "tokenyard/rank_group.h"

namespace tokenyard {

// "rank 0 gave up on ranks 2, 3 in <what>", and what to check.
PeerTimeout peer_timeout(int rank, double seconds, const std::vector<int>& at_fault, std::string_view what);

// Ranks as a store's value.
std::string write_ranks(const std::vector<int>& ranks);
std::vector<int> read_ranks(const std::string& written);

// What the ranks have come for.
struct Purpose {
  enum class Kind : char {
    kPlain = 'p',      // Every rank that is present has to come.
    kExcluding = 'e',  // The same, except for the ranks that any of them names.
    kRejoining = 'j',  // As kExcluding, within recover().
    kRecovering = 'r'  // Whoever does not come is excluded.
  };

  std::string call;  // For people to read. Ranks that differ in it get MismatchError.
  Kind kind = Kind::kPlain;
  int exchange = 0;  // If ranks are excluded: the exchange, by the number of its first set-up.
};

inline const Purpose kMakingAnExchange{"the set-up of an Exchange"};

class Bootstrap {
 public:
  Bootstrap(RankGroup group, Purpose purpose, double timeout, Interrupt interrupt,
            const std::vector<int>& excluded = {});

  int rank() const { return group_.rank; }
  int size() const { return group_.size; }
  const RankGroup& group() const { return group_; }
  double timeout() const { return timeout_; }
  const Interrupt& interrupt() const { return interrupt_; }
  bool after_failure() const { return purpose_.kind != Purpose::Kind::kPlain; }

  // The rendezvous's number, once it is over.
  int number() const { return number_; }

  // The ranks that take part, and those that do not.
  const std::vector<int>& present() const { return present_; }
  std::vector<int> excluded() const;

  // How many seconds a step waits. Ranks that have just found a failure may arrive further apart than the
  // timeout.
  double patience() const;

  // Waits for the others. `meanwhile` is called now and then, and may throw.
  void rendezvous(const Interrupt& meanwhile = {});

  // Whether a peer is waiting for this rank, for the same purpose.
  bool is_awaited() const;

  // Runs `step` and returns its results on all ranks, empty for the excluded. If it throws on one rank, every
  // rank throws. If there has been no rendezvous yet, it follows the step.
  std::vector<std::string> all_gather(const std::function<std::string()>& step,
                                      const Interrupt& meanwhile = {});

  // In place of a step: has the peers throw `error` too. Returns whether they all came to the rendezvous.
  // Those that come later throw it at their deadline, unless this rank tries again.
  bool refuse(const std::exception_ptr& error);

  // Tells the excluded ranks, should they wake, that the `exchange` of a Purpose has gone on without them.
  void post_exclusions(int exchange) const;
  bool was_excluded(int exchange) const;

  // Throws a PeerTimeout that names this rank, if the others have posted its exclusion.
  void require_not_excluded() const;

 private:
  // The first character of what a rank posts in a step. In the rendezvous it is its Purpose::Kind instead.
  static constexpr char kDone = '+', kBadValue = '?', kBadType = '#', kFailed = '!', kExcluding = '-';
  static constexpr char kTimedOut = '@', kLeft = '<';

  // For this long, a wait reads only the keys that it waits for.
  static constexpr double kQuietSeconds = 0.02;

  static std::string key(int number, int step, int rank);
  std::string key(int step, int rank) const { return key(number_, step, rank); }
  void post(char kind, const std::string& body) const;
  void leave(char kind, const std::string& body) const noexcept;
  void throw_if_failed(int peer, const std::string& posted) const;
  std::vector<std::string> collect(const Interrupt& meanwhile);
  bool is_present(int rank) const;
  void drop(const std::vector<int>& ranks);

  // These are in rendezvous.cc.
  struct Arrival;
  struct Arrivals;
  int latest_rendezvous(int rank) const;
  void post_arrival() const;
  void go_to(int number);
  Arrivals read_arrivals(bool thorough);
  Arrivals await_arrivals(const Interrupt& meanwhile);
  void throw_unless_met(const Arrivals& found) const;

  RankGroup group_;
  Purpose purpose_;
  double timeout_;
  Interrupt interrupt_;
  std::vector<int> present_;
  int number_ = 0;
  int step_ = 0;  // The rendezvous is step 0.
};

}  // namespace tokenyard
