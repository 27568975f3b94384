// Every step of source_steps.h and relay_steps.h by name, so that a GPU needs only two kernels for them all.
// A task has independent parts, such as one for each remote host or relay window. Both back ends run this
// code.
#pragma once

#include <cstdint>

#include "exchange/internode/relay_steps.h"
#include "exchange/internode/source_steps.h"

namespace tokenyard::internode {

// Tasks that move no rows. Each part takes `Threads`, as in layout/plan.h.
enum class Task : std::uint8_t {
  kPrepare,
  kPublishSums,
  kAwaitRows,
  kCheckReplies,
  kValidate,
  kFinishReplies,
  kOpen,
  kPublishRows,
  kAwaitSums,
  kClose
};

// Tasks that copy rows. Each part takes a `Copier`. That has for_each(begin, end, body), which shares out the
// calls of body(index), copy(to, from) for one row, and leads(), which is true in one of the threads that run
// a body.
enum class CopyTask : std::uint8_t { kPack, kUnpack, kCopyToOutbox, kGather };

TY_HD int parts_of(Task task, const StagingLayout& staging) {
  if (task == Task::kPrepare) return staging.remote_hosts + 1;
  return task < Task::kOpen ? 1 : staging.relay_windows;
}

TY_HD int parts_of(CopyTask task, const StagingLayout& staging) {
  return task < CopyTask::kCopyToOutbox ? staging.remote_hosts : staging.relay_windows;
}

template <class Threads>
TY_HD void run_part(Task task, Threads& threads, const Job& job, int part) {
  if (task == Task::kPrepare)
    return part == 0 ? begin_call(threads, job) : prepare_message(threads, job, part - 1);
  if (task == Task::kAwaitRows) return await_progress(threads, job, job.at);
  if (task == Task::kOpen) return open_relay_window(threads, job, part);
  if (task == Task::kAwaitSums) return await_sums(threads, job, part);
  if (task == Task::kClose) return close_relay_window(threads, job, part);
  if (threads.lane() != 0) return;
  if (task == Task::kPublishSums) publish_progress(job.at, kInbox, job.chunk.end);
  if (task == Task::kPublishRows) publish_progress(job.source_endpoint(part), kOutbox, job.chunk.end);
  if (task == Task::kCheckReplies) check_replies(job);
  if (task == Task::kValidate) validate_messages(job);
  if (task == Task::kFinishReplies) finish_replies(job);
}

template <class Copier>
TY_HD void run_part(CopyTask task, const Copier& copier, const Job& job, int part) {
  if (task == CopyTask::kPack) pack_rows(copier, job, part);
  if (task == CopyTask::kUnpack) unpack_replies(copier, job, part);
  if (task == CopyTask::kCopyToOutbox) copy_to_outbox(copier, job, part);
  if (task == CopyTask::kGather) gather_slots(copier, job, part);
}

}  // namespace tokenyard::internode
