// Both halves of a combine on the CPU. The sums have the same order and rounding points as on a GPU.
#include <algorithm>
#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "core/cpu.h"
#include "exchange/cpu/rows.h"
#include "formats/compression.h"

namespace tokenyard::cpu {
namespace {

// A float32 sum of rows, which starts at zero. Each thread keeps two rows of memory for it.
class Sum {
 public:
  explicit Sum(const CombineCall& call) : call_(call), width_(call.at.shape().hidden) {
    sums_.assign(width_, 0.0F);
  }

  void add(const Term& term) const { accumulate(term.row, call_.y.dtype, width_, term.weight, sums_.data()); }

  void add_result(int source, int token, int slot) const {
    const int row = call_.route.rows(source, token)[slot];
    if (row >= 0) add(call_.result_term(row, source, token, slot));
    if (!call_.poisons(row)) return;
    poison();
    call_.send_overflow(source);
  }

  void add_results(int source, int token) const {
    for (int slot = 0; slot < call_.at.shape().top_k; ++slot) add_result(source, token, slot);
  }

  static void poison() { std::ranges::fill(sums_, std::numeric_limits<float>::quiet_NaN()); }
  void store(Row to) const { narrow(sums_.data(), width_, call_.y.dtype, to); }

  void add_received(Row row) const {
    if (call_.format == Format::kPlain) return add({row});
    add_compressed(call_.format, row.data, width_, sums_.data());
  }

  void store(Row to, bool travels) const {
    if (call_.format == Format::kPlain || !travels) return store(to);
    compress(call_.format, sums_.data(), width_, to.data);
  }

  // Rounds the sum as if it had travelled.
  void round() const {
    spare_.resize(width_);
    const Row scratch{reinterpret_cast<std::byte*>(spare_.data()), size_of(call_.y.dtype)};
    store(scratch);
    widen(scratch, call_.y.dtype, width_, sums_.data());
  }

  // They are added to each other first, so it is as if the sum had started from them.
  void add_biases(int token) const {
    if (call_.biases == 0) return;
    spare_.assign(width_, 0.0F);
    for (int index = 0; index < call_.biases; ++index)
      accumulate(call_.bias[index].row(token), call_.y.dtype, width_, 1.0F, spare_.data());
    std::ranges::transform(sums_, spare_, sums_.begin(), std::plus());
  }

 private:
  static inline thread_local std::vector<float> sums_, spare_;
  const CombineCall& call_;
  int width_;
};

void copy_biases(const CombineCall& call, int threads) {
  const int hidden = call.at.shape().hidden;
  for (int index = 0; index < call.biases; ++index) {
    if (!call.given_bias[index]) continue;
    for_each_row(call.tokens, hidden, threads, [&](int token) {
      copy(call.given_bias[index].row(token), call.y.dtype, hidden, call.bias[index].row(token));
    });
  }
}

// Calls send(sum, place) for each sum that this rank has for a received token.
template <class Send>
void sum_for_source(const CombineCall& call, const RecvToken& recv, Send send) {
  const Shape& shape = call.at.shape();
  if (!shape.invariant) {
    const Sum sum(call);
    sum.add_results(recv.source, recv.token);
    return send(sum, recv.place);
  }
  for (int slot = 0; slot < shape.top_k; ++slot) {
    if (call.route.rows(recv.source, recv.token)[slot] == kElsewhere) continue;
    const Sum sum(call);
    sum.add_result(recv.source, recv.token, slot);
    send(sum, slot);
  }
}

// The result for one of this rank's tokens. `received(place)` gives the row that a peer has sent.
template <class Received>
void sum_own_token(const CombineCall& call, int token, Received received) {
  const ExpectedSums& expected = call.route.expected_sums()[token];
  const Sum sum(call);
  if (expected.poisoned) Sum::poison();
  if (expected.own_place >= 0 && call.split) {
    sum.add({received(expected.own_place)});
  } else if (expected.own_place >= 0) {
    sum.add_results(call.at.rank, token);
    if (expected.places != 0 || call.biases != 0) sum.round();
  }
  sum.add_biases(token);
  for (int place = 0; place < call.at.shape().places(); ++place) {
    if ((expected.places >> place & 1U) != 0) sum.add_received(received(place));
  }
  sum.store(call.out.row(token));
}

}  // namespace

void send(const CombineCall& call, int threads) {
  if (call.chunk.last) copy_biases(call, threads);
  const RecvList list = call.chunk.list(call.route);
  for_each_row(list.count, call.at.shape().hidden, threads, [&](int index) {
    const RecvToken& recv = list.tokens[index];
    if (!call.sends_to(recv.source) || !call.chunk.takes(recv)) return;
    sum_for_source(call, recv, [&](const Sum& sum, int place) {
      call.at.count(kBytesWritten, recv.source, call.wire_bytes);
      sum.store(call.inbox_row(recv.source, recv.token, place), !call.own_share(recv.source));
    });
  });
}

void receive(const CombineCall& call, int threads) {
  call.report_peer_overflow(call.peer_overflow());
  for_each_row(call.tokens - call.chunk.begin, call.at.shape().hidden, threads, [&](int index) {
    const int token = call.chunk.begin + index;
    sum_own_token(call, token, [&](int place) { return call.inbox_row(call.at.rank, token, place); });
  });
}

void send_packets(const CombineCall& call, const Mailboxes& mailboxes) {
  const SumPackets packets(call);
  PacketRow row(packets.row_packets());
  for (const RecvToken& recv : std::span(call.route.recv_tokens(), call.route.header().recv_tokens)) {
    if (!packets.sends(call, recv)) continue;
    sum_for_source(call, recv, [&](const Sum& sum, int place) {
      call.at.count(kBytesWritten, recv.source, call.wire_bytes);
      sum.store({row.data(), size_of(call.y.dtype)});
      row.send(packets.row(mailboxes.of(recv.source), recv.token, place), mailboxes.tag());
    });
  }
}

void receive_packets(const CombineCall& call, const Mailboxes& mailboxes) {
  const SumPackets packets(call);
  PacketRow row(packets.row_packets());
  for (int token = 0; token < call.tokens; ++token) {
    sum_own_token(call, token, [&](int place) {
      row.receive(packets.row(mailboxes.own(), token, place));
      return Row{row.data(), size_of(call.y.dtype)};
    });
  }
}

}  // namespace tokenyard::cpu
