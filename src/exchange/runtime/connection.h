// A Connection is what one set-up gives a rank: its window, its mappings of its peers' windows, and the relay
// if there are several hosts. An exchange gets a new one whenever the ranks set up again.
#pragma once

#include <cstdint>
#include <memory>

#include "exchange/internode/relay.h"
#include "exchange/protocol/backend.h"
#include "transport/connect.h"

namespace tokenyard {

struct Connection {
  Window& window() const { return *windows.by_rank[at.rank]; }

  // Points `at` to the private mapping of this rank's window.
  void bind_window() {
    at.window = window().private_data();
    at.state = &at.own().control().state;
  }

  Endpoint at;
  std::int64_t bytes = 0;  // Of this rank's window and staging area.
  Windows windows;
  std::shared_ptr<Window> sink;  // Takes the flags and metadata for excluded ranks, if there are any.

  // The destructors of these two wait for their work, so they must run before the windows are unmapped.
  std::shared_ptr<Timeline> timeline;
  std::unique_ptr<internode::Relay> relay;  // If there are several hosts.
};

}  // namespace tokenyard
