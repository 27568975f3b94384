// Says how two ranks' calls differed.
#pragma once

#include <string>

#include "exchange/layout/control.h"

namespace tokenyard {

// The message of a MismatchError. It is empty if there is no dispute.
std::string describe(const Mismatch& mismatch);

// That `rank` is meeting its peers in the store, and will not make their call.
Mismatch left_for_rendezvous(int rank);

}  // namespace tokenyard
