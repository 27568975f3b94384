// A pipelined layer runs its experts in waves: each is a range of the rank's groups. While one wave computes,
// the rows of later waves arrive and the sums of earlier ones leave.
//
//   main stream   send  meet  pull 0 | experts 0 | experts 1 | experts 2 | sums 2  meet  receive
//   side stream                      | pull 1  pull 2 | sums 0 | sums 1  |
//
// A received token is pulled once, in the wave of its first group here, and summed in that of its last. Each
// box above is a kernel or several, and events order them. So no block waits for another, and peers see an
// ordinary dispatch and an ordinary combine: they need not be pipelined themselves.
//
// The CPU and the GPU run the code in this file.
#pragma once

#include <cstdint>

#include "exchange/protocol/dispatch_plan.h"

namespace tokenyard {

inline constexpr int kMaxWaves = 32;

struct Waves {
  int count = 1;
  int bounds[kMaxWaves + 1] = {};  // Wave w has the groups from bounds[w] up to bounds[w + 1].

  TY_HD int of(int group) const {
    int wave = 0;
    while (bounds[wave + 1] <= group) ++wave;
    return wave;
  }
};

// The received tokens, sorted by the wave in which something is done to them.
struct WaveList {
  std::uint8_t* waves = nullptr;  // Of each of the route's tokens.
  RecvToken* tokens = nullptr;
  std::int32_t* bounds = nullptr;  // Wave w has the tokens from bounds[w] up to bounds[w + 1].

  Chunk chunk(int wave, int count) const {
    Chunk part;
    part.last = wave == count - 1;
    part.wave_tokens = tokens;
    part.wave_range = bounds + wave;
    return part;
  }
};

// The sum that a peer will put in one place of the inbox, once it has run `groups` of its groups.
struct AwaitedSum {
  std::int16_t rank = 0;
  std::int16_t groups = 0;  // 0 if none is coming, or it has been copied.
};

// Every rank's slots, in this rank's device memory. Each is laid out as in a window.
struct SlotCopies {
  std::byte* data = nullptr;

  TY_HD static std::int64_t bytes_of_one(const Endpoint& at) { return at.layout.outbox - at.layout.experts; }
  TY_HD std::byte* of(const Endpoint& at, int rank) const { return data + rank * bytes_of_one(at); }
  TY_HD WindowView view(const Endpoint& at, int rank) const {
    return {of(at, rank) - at.layout.experts, at.layout, 0};
  }
};

struct WavePlan {
  DispatchCall call;
  SlotCopies slots;  // If there are any, they are read in place of the windows.
  Waves waves;
  WaveList pulls, sums;
  AwaitedSum* awaited = nullptr;  // [tokens, places], if the inbox is to be copied.
};

// Does for one received token all that `receive` would, but for copying it.
TY_HD void place_recv_token(const WavePlan& plan, int index) {
  const DispatchCall& call = plan.call;
  RecvToken& recv = call.route.recv_tokens()[index];
  const RecvToken token = recv;
  const WindowView source =
      plan.slots.data != nullptr ? plan.slots.view(call.at, token.source) : call.at.box_of(token.source);
  int first_slot = 0, least = call.at.groups(), most = 0;
  for (int slot = call.at.shape().top_k - 1; slot >= 0; --slot) {
    const RecvSlot read = read_slot(call, source, token, slot);
    receive_slot(call, token, slot, read, call.at.own().first_rows(token.source));
    if (read.where < 0) continue;
    first_slot = slot;
    least = read.where < least ? read.where : least;
    most = read.where > most ? read.where : most;
  }
  recv.place = call.at.shape().place(call.at.rank, first_slot);
  plan.pulls.waves[index] = static_cast<std::uint8_t>(plan.waves.of(least < most ? least : most));
  plan.sums.waves[index] = static_cast<std::uint8_t>(plan.waves.of(most));
}

TY_HD AwaitedSum awaited_sum(const DispatchCall& call, int token, int place) {
  if ((call.route.expected_sums()[token].places >> place & 1U) == 0) return {};
  const Shape& shape = call.at.shape();
  const ExpertPartition& partition = call.at.layout.partition;
  const ExpertMap expert_map = call.at.expert_map();
  const auto expert = [&](int slot) {
    return expert_map.physical(call.ids.integer(token, slot), token * shape.top_k + slot);
  };
  const int rank = shape.invariant || shape.places_by_slot() ? partition.owner(expert(place)) : place;
  int last = 0;
  for (int slot = 0; slot < shape.top_k; ++slot) {
    const int group = partition.group(expert(slot), rank);
    last = group > last ? group : last;
  }
  return {static_cast<std::int16_t>(rank), static_cast<std::int16_t>(last + 1)};
}

// The first of two steps after `meet`.
TY_HD void place_tokens(const WavePlan& plan, int lane, int lanes) {
  const DispatchCall& call = plan.call;
  for (int index = lane; index < call.route.header().recv_tokens; index += lanes)
    place_recv_token(plan, index);
  if (plan.awaited == nullptr || call.at.stopped()) return;
  const int places = call.at.shape().places();
  for (int index = lane; index < call.tokens * places; index += lanes)
    plan.awaited[index] = awaited_sum(call, index / places, index % places);
}

// The second, for one wave of one list. It keeps the route's order, which spreads the tokens over the links.
template <class Threads>
TY_HD void list_wave(Threads& threads, const RouteView& route, const WaveList& list, int wave) {
  const int count = route.header().recv_tokens;
  const int run = ceil_div(count, threads.size());
  const int begin = threads.lane() * run;
  const int end = begin + run < count ? begin + run : count;
  int earlier = 0, own = 0;
  for (int index = begin; index < end; ++index) {
    earlier += list.waves[index] < wave ? 1 : 0;
    own += list.waves[index] == wave ? 1 : 0;
  }
  int first = 0, size = 0;
  threads.exclusive_sum(earlier, first);
  int next = first + threads.exclusive_sum(own, size);
  for (int index = begin; index < end; ++index) {
    if (list.waves[index] == wave) list.tokens[next++] = route.recv_tokens()[index];
  }
  if (threads.lane() != 0) return;
  if (wave == 0) list.bounds[0] = 0;
  list.bounds[wave + 1] = first + size;
}

}  // namespace tokenyard
