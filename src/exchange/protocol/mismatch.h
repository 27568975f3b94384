// A mismatch is two ranks making different calls at the same point. This puts one into words.
#pragma once

#include <string>

#include "exchange/layout/control.h"

namespace tokenyard {

// The message of a MismatchError. It is empty if there is no mismatch.
std::string describe(const Mismatch& mismatch);

// That `rank` is waiting for its peers in the store, and will not make their call.
Mismatch left_for_rendezvous(int rank);

}  // namespace tokenyard
