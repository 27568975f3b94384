// Every step of source.h and mirror.h by name, so that a device has two things to run. Both back ends run
// this code.
#pragma once

#include <cstdint>

#include "exchange/internode/relay_steps.h"
#include "exchange/internode/source_steps.h"

namespace tokenyard::relay {

// Each part of one of these takes a team, as in exchange/layout/plan.h.
enum class Chore : std::uint8_t {
  kAddress,
  kPublishSums,
  kAwaitRows,
  kCheckReplies,
  kAdmit,
  kSeal,
  kOpen,
  kPublishRows,
  kAwaitSums,
  kClose
};

// Each part of one of these takes a mover. That has for_each(begin, end, body), which shares out the calls of
// body(index), copy(to, from) for one row, and leads(), which is true in one of the threads that run a body.
enum class Move : std::uint8_t { kPack, kUnpack, kLand, kGather };

TY_HD int parts_of(Chore chore, const Depot& depot) {
  if (chore == Chore::kAddress) return depot.remotes + 1;
  return chore < Chore::kOpen ? 1 : depot.mirrors;
}

TY_HD int parts_of(Move move, const Depot& depot) {
  return move < Move::kLand ? depot.remotes : depot.mirrors;
}

template <class Team>
TY_HD void run_part(Chore chore, Team& team, const Job& job, int part) {
  if (chore == Chore::kAddress)
    return part == 0 ? begin_call(team, job) : address_parcel(team, job, part - 1);
  if (chore == Chore::kAwaitRows) return await_progress(team, job, job.at);
  if (chore == Chore::kOpen) return open_mirror(team, job, part);
  if (chore == Chore::kAwaitSums) return await_sums(team, job, part);
  if (chore == Chore::kClose) return close_mirror(team, job, part);
  if (team.lane() != 0) return;
  if (chore == Chore::kPublishSums) publish_progress(job.at, kInbox, job.pass.end);
  if (chore == Chore::kPublishRows) publish_progress(job.mirror_end(part), kOutbox, job.pass.end);
  if (chore == Chore::kCheckReplies) check_replies(job);
  if (chore == Chore::kAdmit) admit_parcels(job);
  if (chore == Chore::kSeal) seal_replies(job);
}

template <class Mover>
TY_HD void run_part(Move move, const Mover& mover, const Job& job, int part) {
  if (move == Move::kPack) pack_rows(mover, job, part);
  if (move == Move::kUnpack) unpack_replies(mover, job, part);
  if (move == Move::kLand) land_rows(mover, job, part);
  if (move == Move::kGather) gather_slots(mover, job, part);
}

}  // namespace tokenyard::relay
