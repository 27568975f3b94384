// Every step of a call across hosts by name, so that one kernel can run any of them, or several in a row. A
// task has independent parts, such as one for each remote host or relay window. Both back ends run this code.
#pragma once

#include <cstdint>

#include "exchange/internode/relay_checks.h"
#include "exchange/internode/relay_steps.h"
#include "exchange/internode/source_steps.h"

namespace tokenyard::internode {

// Tasks that move no rows. Each part takes `Threads`, as in layout/plan.h.
enum class Task : std::uint8_t {
  kPrepare,
  // These have one part.
  kOpenOwn,
  kAnnounceOwn,
  kMeetOwn,
  kPublishSums,
  kAwaitRows,
  kCheckReplies,
  kValidate,
  kFinishReplies,
  // These have one for each relay window.
  kOpen,
  kPublishRows,
  kAwaitSums,
  kClose
};

// Tasks that move rows. Each part takes `Rows`, which has:
//
//   for_each(begin, end, body)   shares out the calls of body(index). Several threads may make the same call
//   copy(to, from), sum(Sum)     within a body: this thread's share of one row
//   for_each_entry(count, body)  within a body: this thread's share of the calls of another
//   leads()                      within a body: true in one of the threads that make the call
enum class RowTask : std::uint8_t { kSendSums, kWeighOwnHost, kPack, kUnpack, kCopyToOutbox, kFillReply };

inline constexpr int kBeginParts = 16;  // Of kPrepare, after one for each message.

TY_HD int parts_of(Task task, const StagingLayout& staging) {
  if (task == Task::kPrepare) return staging.remote_hosts + kBeginParts;
  return task < Task::kOpen ? 1 : staging.relay_windows;
}

TY_HD int parts_of(RowTask task, const StagingLayout& staging) {
  if (task < RowTask::kPack) return 1;
  return task < RowTask::kCopyToOutbox ? staging.remote_hosts : staging.relay_windows;
}

template <class Threads>
TY_HD void run_part(Task task, Threads& threads, const Job& job, int part) {
  if (task == Task::kPrepare) {
    const int past_messages = part - job.staging.remote_hosts;
    if (past_messages < 0) return prepare_message(threads, job, part);
    return begin_call(job, past_messages * threads.size() + threads.lane(), kBeginParts * threads.size());
  }
  if (task == Task::kOpenOwn) return open_buffer(threads, job.at, job.info);
  if (task == Task::kAnnounceOwn)
    return announce(job.at, job.box(), Flag::kSent, threads.lane(), threads.size());
  if (task == Task::kMeetOwn) return static_cast<void>(meet_peers(threads, job.at, job.box()));
  if (task == Task::kAwaitRows) return await_progress(threads, job, job.at);
  if (task == Task::kOpen) return open_relay_window(threads, job, part);
  if (task == Task::kPublishRows) return publish_rows(threads, job, part);
  if (task == Task::kAwaitSums) return await_sums(threads, job, part);
  if (task == Task::kClose) return close_relay_window(threads, job, part);
  if (threads.lane() != 0) return;
  if (task == Task::kPublishSums) publish_progress(job.at, kInbox, job.chunk.end);
  if (task == Task::kCheckReplies) check_replies(job);
  if (task == Task::kValidate) validate_messages(job);
  if (task == Task::kFinishReplies) finish_replies(job);
}

template <class Rows>
TY_HD void run_part(RowTask task, Rows& rows, const Job& job, int part) {
  if (task == RowTask::kSendSums) send_sums(rows, job);
  if (task == RowTask::kWeighOwnHost) weigh_own_host(rows, job);
  if (task == RowTask::kPack) pack_rows(rows, job, part);
  if (task == RowTask::kUnpack) unpack_replies(rows, job, part);
  if (task == RowTask::kCopyToOutbox) copy_to_outbox(rows, job, part);
  if (task == RowTask::kFillReply) fill_reply(rows, job, part);
}

}  // namespace tokenyard::internode
