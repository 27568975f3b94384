// Launches the steps of sequencing.h. Open and meet are one small block, and send and receive never
// wait for a peer.
#pragma once

#include "core/cuda/runtime.h"
#include "exchange/protocol/returns.h"
#include "exchange/protocol/source_weights.h"

namespace tokenyard::gpu {

void open(const Queue& queue, const Endpoint& at, const CallInfo& info);
void stop(const Queue& queue, const Endpoint& at, const Fault& fault);
void send(const Queue& queue, const DispatchCall& call);
void meet(const Queue& queue, const DispatchCall& call);
void receive(const Queue& queue, const DispatchCall& call);

void share_weights(const Queue& queue, const CombineCall& call, WeightPhase part);
void meet(const Queue& queue, const CombineCall& call);
// Send or receive.
template <Format kFormat>
void launch_combine(const Queue& queue, const CombineCall& call, bool sending);
void copy_biases(const Queue& queue, const CombineCall& call);
void launch_returns(const Queue& queue, const ReturnCall& call, bool sending);

// All four steps as one kernel, whose blocks wait. Returns false, and launches nothing, if it cannot take the
// call.
bool fused(const Queue& queue, const DispatchCall& call, int blocks);
bool fused(const Queue& queue, const CombineCall& call, int blocks);

}  // namespace tokenyard::gpu
