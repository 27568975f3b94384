#include "exchange/internode/relay_call.h"

#include <algorithm>
#include <utility>

#include "core/trace.h"

namespace tokenyard::internode {
namespace {

// Of one message. At 50 GB/s it takes 170 µs, several times what a transfer costs to start.
constexpr int kChunkBytes = 8 << 20;

// A relay call does not poll for the program's signals.
const Interrupt kNoInterrupt;

Matrix matrix_at(void* data, std::int64_t row_step, DType dtype) {
  Matrix matrix;
  matrix.data = static_cast<std::byte*>(data);
  matrix.row_step = row_step;
  matrix.column_step = size_of(dtype);
  matrix.dtype = dtype;
  return matrix;
}

}  // namespace

std::vector<Chunk> chunks_over(const Job& job, int tokens) {
  // With a row for each slot, the host does not know where a token's rows start.
  const int step = job.sized_on_host && !job.row_per_slot() ? kChunkBytes / job.row_bytes : Chunk::kEnd;
  std::vector<Chunk> chunks;
  int begin = 0;
  for (; tokens - begin > step; begin += step)
    chunks.push_back({job.table(job.staging.remote_host_of), begin, begin + step, false});
  chunks.push_back({job.table(job.staging.remote_host_of), begin, Chunk::kEnd, true});
  return chunks;
}

RelayCall::RelayCall(const Job& job, const Partners& partners, RelayExecutor& executor, Device device,
                     Context own)
    : job_(job), partners_(partners), executor_(executor), device_(device), own_(std::move(own)) {
  const Shape& shape = job.at.shape();
  const MessageHeader full{.tokens = shape.max_tokens,
                           .rows = shape.max_tokens * (job.row_per_slot() ? shape.top_k : 1)};
  sent_.assign(partners.relays.size(), full);
  arrived_.assign(partners.sources.size(), full);
}

void RelayCall::run(Task task) { executor_.run(task, job_, own_, kNoInterrupt); }

// Exchanges the headers alone, which have the sizes. Returns false if the relay has given up, after which it
// sends nothing.
bool RelayCall::learn_sizes() {
  if (!job_.sized_on_host) return true;
  if (job_.given_up()) return false;
  send_to_relays({.header = true});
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

// Both ends of a message work out the same list. A reply's header and values go with its last rows.
Transfers RelayCall::transfers(bool outgoing, Parts parts) const {
  const std::vector<int>& peers = outgoing ? partners_.relays : partners_.sources;
  const Chunk& chunk = job_.chunk;
  const int top_k = job_.at.shape().top_k;
  Transfers list;
  for (int index = 0; index < std::ssize(peers); ++index) {
    const MessageView message = outgoing ? job_.outgoing(index) : job_.incoming(index);
    const MessageHeader& known = (outgoing ? sent_ : arrived_)[index];
    if (chunk.begin > 0 && chunk.begin >= known.tokens) continue;
    const auto add = [&](void* data, std::int64_t count, int unit, const std::int32_t* real_count) {
      if (count == 0) return;
      list.push_back({peers[index], static_cast<std::byte*>(data), round_up<std::int64_t>(count * unit, 16),
                      real_count, unit});
    };
    const bool ends = chunk.end >= known.tokens;
    const bool described = job_.box() == kOutbox || !parts.rows || ends;
    if (parts.values && described) add(message.values(0), known.tokens, top_k * 4, &message.header()->tokens);
    if (parts.experts) add(message.experts(0), known.tokens, top_k * 2, &message.header()->tokens);
    if (parts.header && described) add(message.header(), 1, sizeof(MessageHeader), nullptr);
    if (parts.rows)
      add(message.row(chunk.begin), (ends ? known.rows : chunk.end) - chunk.begin, job_.row_bytes,
          &message.header()->rows);
  }
  return list;
}

// Sends this rank's messages, and receives those of the sources that it relays.
void RelayCall::send_to_relays(Parts parts) {
  executor_.send_recv(transfers(true, parts), transfers(false, parts), own_);
  run(Task::kValidate);
}

void RelayCall::dispatch(const RowShape& shape) {
  const Traced range("tokenyard dispatch: relay");
  if (!learn_sizes()) return;
  const bool plan = job_.op == RelayOp::kNewRoute;
  const std::int64_t slots_step = std::int64_t{job_.at.shape().top_k} * 4;
  const auto steps = make_steps(device_, own_, kNoInterrupt);
  for (const Chunk& chunk : chunks()) {
    job_.chunk = chunk;
    const bool first = chunk.begin == 0;
    send_to_relays({.values = first, .experts = first && plan, .header = !job_.sized_on_host, .rows = true});
    if (first) run(Task::kOpen);
    executor_.run(CopyTask::kCopyToOutbox, job_, own_);
    for (int window = 0; first && window < std::ssize(arrived_); ++window) {
      const MessageView message = job_.incoming(window);
      steps->send(DispatchCall{.at = job_.source_endpoint(window, partners_.sources[window]),
                               .route = job_.route_in(job_.incoming(window)),
                               .plan = plan,
                               .vote = arrived_[window].vote,
                               .relayed = true,
                               .tokens = arrived_[window].tokens,
                               .shape = shape,
                               .ids = matrix_at(message.ids(), slots_step, DType::kInt32),
                               .weights = matrix_at(message.values(0), slots_step, DType::kFloat32)});
    }
    run(chunk.last ? Task::kClose : Task::kPublishRows);
  }
}

void RelayCall::sum(int window, Format format, DType dtype) {
  const int end = std::min(job_.chunk.end, arrived_[window].tokens);
  if (end <= job_.chunk.begin) return;
  make_steps(device_, own_, kNoInterrupt)
      ->receive(CombineCall{.at = job_.source_endpoint(window, partners_.sources[window]),
                            .route = job_.route_in(job_.incoming(window)),
                            .tokens = end,
                            .format = format,
                            .relayed = true,
                            .y = matrix_at(nullptr, 0, dtype),
                            .out = matrix_at(job_.incoming(window).row(0), job_.row_bytes, dtype),
                            .chunk = {.begin = job_.chunk.begin, .last = false}});
}

void RelayCall::combine(Format format, DType dtype) {
  const Traced range("tokenyard combine: relay");
  if (!learn_sizes()) return;
  send_to_relays({.experts = true, .header = !job_.sized_on_host});
  run(Task::kOpen);
  const Parts reply{.values = job_.op != RelayOp::kCombine, .header = true, .rows = true};
  for (const Chunk& chunk : chunks()) {
    job_.chunk = chunk;
    run(Task::kAwaitSums);
    if (reply.values || job_.row_per_slot()) executor_.run(CopyTask::kGather, job_, own_);
    for (int window = 0; !job_.row_per_slot() && window < std::ssize(arrived_); ++window)
      sum(window, format, dtype);
    run(Task::kFinishReplies);
    executor_.send_recv(transfers(false, reply), transfers(true, reply), own_);
  }
  run(Task::kClose);
}

}  // namespace tokenyard::internode
