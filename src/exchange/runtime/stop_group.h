// The exchanges that one rank has made on one group are siblings. When one gives up on a peer they all stop,
// so that a lost peer costs one timeout, however many exchanges a model has.
//
// On a GPU the host may be busy, or waiting for a graph, when a kernel gives up. So a thread watches the
// siblings' reports, and passes the news to the others' kernels.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <vector>

#include "exchange/protocol/backend.h"
#include "tokenyard/errors.h"
#include "tokenyard/rank_group.h"

namespace tokenyard {

class Sequencer;

// One exchange's entry in that list. Any thread may use it.
class StopGroup {
 public:
  // `timeline` lasts until leave().
  StopGroup(const RankGroup& group, Sequencer& owner, Timeline& timeline, bool on_gpu);
  StopGroup(const StopGroup&) = delete;
  StopGroup& operator=(const StopGroup&) = delete;
  ~StopGroup() { leave(); }

  void leave();

  // The oldest first, with this one's owner among them.
  std::vector<std::shared_ptr<Sequencer>> all() const;
  static std::vector<std::shared_ptr<Sequencer>> on(const RankGroup& group);

  // This exchange runs again. No failure so far stops it, nor any of ranks that it has `excluded`.
  void begin_epoch(std::vector<int> excluded);

  // This exchange has raised `error`. Returns whether that was news.
  bool stop_all(const PeerTimeout& error);

  // What a sibling raised, if this exchange has to stop for it.
  std::exception_ptr cause() const;

  // Ends this exchange's own waits, and blames nobody.
  void end_waits();

 private:
  struct List;

  static std::vector<std::shared_ptr<Sequencer>> owners_in(List& list);
  void spread(const Fault& fault);
  void request_stop(const Fault& fault);

  const std::shared_ptr<List> list_;
  Sequencer& owner_;
  Report& report_;
  StopRequest& request_;
  const bool on_gpu_;

  // The list's mutex guards these.
  std::vector<int> excluded_;
  bool stopped_ = false;  // So a failure of its own is no news.
  std::exception_ptr cause_;
  std::atomic<bool> has_cause_{false};  // Calls read it without the mutex.
};

}  // namespace tokenyard
