#include "exchange/internode/relay_call.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/trace.h"
#include "exchange/internode/message_parts.h"

namespace tokenyard::internode {
namespace {

// Of one message. At 50 GB/s it takes 170 µs, several times what a transfer costs to start.
constexpr int kChunkBytes = 8 << 20;

// A relay call does not poll for the program's signals.
const Interrupt kNoInterrupt;

}  // namespace

std::vector<Chunk> chunks_over(const Job& job, int tokens) {
  // With a row for each slot, the host does not know where a token's rows start.
  const int step = job.sized_on_host() && !job.row_per_slot() ? kChunkBytes / job.row_bytes : Chunk::kEnd;
  std::vector<Chunk> chunks;
  int begin = 0;
  for (; tokens - begin > step; begin += step)
    chunks.push_back({job.table(job.staging.remote_host_of), begin, begin + step, false});
  chunks.push_back({job.table(job.staging.remote_host_of), begin, Chunk::kEnd, true});
  return chunks;
}

RelayCall::RelayCall(const Job& job, const Partners& partners, RelayExecutor& executor, Context own)
    : job_(job),
      partners_(partners),
      executor_(executor),
      own_(std::move(own)),
      sent_(partners.relays.size(), fullest_header(job)),
      arrived_(partners.sources.size(), fullest_header(job)) {}

MessageView RelayCall::message(bool outgoing, int index) const {
  return outgoing ? job_.outgoing(index) : job_.incoming(index);
}

void RelayCall::run(Task task) { executor_.run(task, job_, own_, kNoInterrupt); }

// Exchanges the headers alone, which have the sizes. Returns false if the relay has given up, after which it
// sends nothing.
bool RelayCall::learn_sizes() {
  if (!job_.sized_on_host()) return true;
  if (job_.given_up()) return false;
  const auto headers = [this](bool outgoing) {
    Transfers list;
    for (int index = 0; const int peer : outgoing ? partners_.relays : partners_.sources)
      list.push_back(
          {peer, reinterpret_cast<std::byte*>(message(outgoing, index++).header()), sizeof(MessageHeader)});
    return list;
  };
  executor_.send_recv(job_, headers(true), headers(false), own_);
  run(Task::kValidate);
  executor_.synchronize(own_);
  std::copy_n(job_.report->sent, sent_.size(), sent_.begin());
  std::copy_n(job_.report->arrived, arrived_.size(), arrived_.begin());
  return !job_.given_up();
}

std::vector<Chunk> RelayCall::chunks() const {
  int most = 0;
  for (const auto* headers : {&sent_, &arrived_}) {
    for (const MessageHeader& header : *headers) most = std::max(most, header.tokens);
  }
  return chunks_over(job_, most);
}

// Of the job's chunk, for this rank's own messages or for those of the sources that it relays.
Transfers RelayCall::transfers(bool outgoing) const {
  Transfers list;
  for (int index = 0; const int peer : outgoing ? partners_.relays : partners_.sources) {
    const MessageParts parts =
        parts_of(job_, message(outgoing, index), peer, (outgoing ? sent_ : arrived_)[index]);
    std::ranges::copy_if(parts, std::back_inserter(list),
                         [](const Transfer& part) { return part.bytes > 0; });
    ++index;
  }
  return list;
}

void RelayCall::dispatch() {
  const Traced range("tokenyard dispatch: relay");
  if (!learn_sizes()) return;
  for (const Chunk& chunk : chunks()) {
    job_.chunk = chunk;
    executor_.send_recv(job_, transfers(true), transfers(false), own_);
    run(Task::kValidate);
    if (chunk.begin == 0) run(Task::kOpen);
    executor_.run(RowTask::kCopyToOutbox, job_, own_);
    run(Task::kPublishRows);
  }
  run(Task::kClose);
}

void RelayCall::combine() {
  const Traced range("tokenyard combine: relay");
  if (!learn_sizes()) return;
  if (!job_.sized_on_host()) run(Task::kValidate);
  run(Task::kOpen);
  for (const Chunk& chunk : chunks()) {
    job_.chunk = chunk;
    run(Task::kAwaitSums);
    executor_.run(RowTask::kFillReply, job_, own_);
    run(Task::kFinishReplies);
    executor_.send_recv(job_, transfers(false), transfers(true), own_);
  }
  run(Task::kClose);
}

}  // namespace tokenyard::internode
