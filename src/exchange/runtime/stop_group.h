// The exchanges that one rank has made on one RankGroup stop together. When one gives up on a peer they all
// stop, so that a lost peer costs one timeout, however many exchanges a model has.
//
// On a GPU the host may be busy, or waiting for a graph, when a kernel gives up. So a thread watches the
// exchanges' reports, and tells the others' kernels to stop.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <vector>

#include "exchange/protocol/backend.h"
#include "tokenyard/errors.h"
#include "tokenyard/rank_group.h"

namespace tokenyard {

class Communicator;

// One exchange's handle on that set of exchanges. Any thread may use it.
class StopGroup {
 public:
  // An open exchange. `owner` keeps `communicator` alive.
  struct OpenExchange {
    std::shared_ptr<void> owner;
    Communicator* communicator;
  };

  // `timeline` lasts until leave().
  StopGroup(const RankGroup& group, Communicator& communicator, Timeline& timeline, bool on_gpu);
  StopGroup(const StopGroup&) = delete;
  StopGroup& operator=(const StopGroup&) = delete;
  ~StopGroup() { leave(); }

  // `owner` is whatever keeps the communicator alive. The exchange is listed by exchanges() from then on.
  void set_owner(const std::shared_ptr<void>& owner);
  std::shared_ptr<void> owner() const;

  void leave();

  // The oldest first, this exchange included.
  std::vector<OpenExchange> exchanges() const;
  static std::vector<OpenExchange> exchanges_on(const RankGroup& group);

  // This exchange runs again. No failure so far stops it, nor does a later one of the `excluded` ranks.
  void begin_epoch(std::vector<int> excluded);

  // This exchange has raised `error`. Returns false if the group had stopped it with an error already.
  bool stop_all(const PeerTimeout& error);

  // The error that an exchange of the group raised, if this one has to stop for it.
  std::exception_ptr cause() const;

  // Ends this exchange's own waits, and blames nobody.
  void end_waits();

 private:
  struct List;

  static std::vector<OpenExchange> exchanges_in(List& list);
  void spread(const Fault& fault);
  void request_stop(const Fault& fault);

  const std::shared_ptr<List> list_;
  Communicator& communicator_;
  Report& report_;
  StopRequest& request_;
  const bool on_gpu_;

  // The list's mutex guards these.
  std::weak_ptr<void> owner_;
  std::vector<int> excluded_;
  bool stopped_ = false;  // If so, a failure that it finds later is not spread.
  std::exception_ptr cause_;
  std::atomic<bool> has_cause_{false};  // Calls read it without the mutex.
};

}  // namespace tokenyard
