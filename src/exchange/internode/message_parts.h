// Which of a message's bytes travel. Both of its ends work out the same parts: on the host, or over NVSHMEM
// in the kernel that moves them. The header comes first, so that even a rank that makes another call can read
// it.
#pragma once

#include <array>
#include <cstdint>

#include "exchange/internode/job.h"

namespace tokenyard::internode {

// A part that does not travel has no bytes.
using MessageParts = std::array<Transfer, kMostTransfers>;

TY_HD MessageHeader fullest_header(const Job& job) {
  return {.tokens = job.max_tokens, .rows = job.max_tokens * (job.row_per_slot() ? job.at.shape().top_k : 1)};
}

// Of the job's chunk, for a message with at most the tokens and rows of `most`.
TY_HD MessageParts parts_of(const Job& job, MessageView message, int peer, const MessageHeader& most) {
  const Chunk& chunk = job.chunk;
  if (chunk.begin > 0 && chunk.begin >= most.tokens) return {};
  const auto part = [&](void* data, std::int64_t count, int unit, const std::int32_t* real_count) {
    return Transfer{peer, static_cast<std::byte*>(data), round_up<std::int64_t>(count * unit, 16),
                    job.sizing == Sizing::kBySender ? real_count : nullptr, unit};
  };
  const bool is_reply = job.box() == kInbox, ends = chunk.end >= most.tokens;
  MessageHeader* header = is_reply ? message.reply() : message.header();
  // What describes the rows goes with a dispatch's first chunk, and with a reply's last.
  const bool described = is_reply ? ends : chunk.begin == 0;
  const int slots_of = described ? most.tokens : 0, top_k = job.at.shape().top_k;
  const int record_bytes = is_reply ? 4 : static_cast<int>(sizeof(SlotRecord));
  return {
      part(header, described && (is_reply || !job.sized_on_host()) ? 1 : 0, sizeof(MessageHeader), nullptr),
      part(message.records(0), job.op != RelayOp::kCombine ? slots_of : 0, top_k * record_bytes,
           &header->tokens),
      part(message.experts(0), job.op == RelayOp::kNewRoute ? slots_of : 0, top_k * 2, &header->tokens),
      part(message.row(chunk.begin), (ends ? most.rows : chunk.end) - chunk.begin, job.row_bytes,
           &header->rows)};
}

}  // namespace tokenyard::internode
