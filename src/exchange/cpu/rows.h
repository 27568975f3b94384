// The steps that move rows on the CPU. None of them waits for a peer.
#pragma once

#include "exchange/protocol/call.h"

namespace tokenyard::cpu {

void send(const DispatchCall& call, int threads);
void receive(const DispatchCall& call, int threads);
void send(const CombineCall& call, int threads);
void receive(const CombineCall& call, int threads);

}  // namespace tokenyard::cpu
